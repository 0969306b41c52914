# Azure: 2 x h100-nvl, 80 Gb/s of TCP.
# Source: MicrosoftDocs/azure-compute-docs.
device: h100-nvl
name: Standard_NC80adis_H100_v5
devices: 2
devices_per_node: 2
bridged: true
nic_gbps_per_node: 80
fabric: tcp
host_memory: 640GiB
