# AWS: 4 x t4, 50 Gb/s of EFA.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: t4
name: g4dn.12xlarge
devices: 4
devices_per_node: 4
nic_gbps_per_node: 50
fabric: efa
host_memory: 192GiB
