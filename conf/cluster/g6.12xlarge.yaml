# AWS: 4 x l4, 40 Gb/s of EFA.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: l4
name: g6.12xlarge
devices: 4
devices_per_node: 4
nic_gbps_per_node: 40
fabric: efa
host_memory: 192GiB
