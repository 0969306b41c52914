# AWS: 8 x l4, 100 Gb/s of EFA.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: l4
name: g6.48xlarge
devices: 8
devices_per_node: 8
nic_gbps_per_node: 100
fabric: efa
host_memory: 768GiB
