# AWS: 4 x a10g, 40 Gb/s of EFA.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: a10g
name: g5.12xlarge
devices: 4
devices_per_node: 4
nic_gbps_per_node: 40
fabric: efa
host_memory: 192GiB
