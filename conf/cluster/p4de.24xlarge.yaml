# AWS: 8 x a100-80gb, 400 Gb/s of EFA.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: a100-80gb
name: p4de.24xlarge
devices: 8
devices_per_node: 8
nic_gbps_per_node: 400
fabric: efa
host_memory: 1152GiB
