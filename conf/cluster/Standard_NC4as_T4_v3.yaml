# Azure: 1 x t4, 8 Gb/s of TCP.
# Source: MicrosoftDocs/azure-compute-docs.
device: t4
name: Standard_NC4as_T4_v3
devices: 1
devices_per_node: 1
nic_gbps_per_node: 8
fabric: tcp
host_memory: 28GiB
