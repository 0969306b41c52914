# AWS: 8 x b300, 6400 Gb/s of EFA.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: b300
name: p6-b300.48xlarge
devices: 8
devices_per_node: 8
nic_gbps_per_node: 6400
fabric: efa
host_memory: 4096GiB
