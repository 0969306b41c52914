# AWS: 8 x l40s, 400 Gb/s of EFA.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: l40s
name: g6e.48xlarge
devices: 8
devices_per_node: 8
nic_gbps_per_node: 400
fabric: efa
host_memory: 1536GiB
