# AWS: 8 x h200, 3200 Gb/s of EFA.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: h200
name: p5e.48xlarge
devices: 8
devices_per_node: 8
nic_gbps_per_node: 3200
fabric: efa
host_memory: 2048GiB
