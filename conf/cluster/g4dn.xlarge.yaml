# AWS: 1 x t4, 5 Gb/s of TCP.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: t4
name: g4dn.xlarge
devices: 1
devices_per_node: 1
nic_gbps_per_node: 5  # sustained; it bursts to 25 Gb/s
fabric: tcp
host_memory: 16GiB
