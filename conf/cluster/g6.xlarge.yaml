# AWS: 1 x l4, 2.5 Gb/s of TCP.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: l4
name: g6.xlarge
devices: 1
devices_per_node: 1
nic_gbps_per_node: 2.5  # sustained; it bursts to 10 Gb/s
fabric: tcp
host_memory: 16GiB
