# AWS: 4 x l40s, 100 Gb/s of EFA.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: l40s
name: g6e.12xlarge
devices: 4
devices_per_node: 4
nic_gbps_per_node: 100
fabric: efa
host_memory: 384GiB
