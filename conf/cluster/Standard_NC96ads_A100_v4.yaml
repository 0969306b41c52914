# Azure: 4 x a100-80gb-pcie, 80 Gb/s of TCP.
# Source: MicrosoftDocs/azure-compute-docs.
device: a100-80gb-pcie
name: Standard_NC96ads_A100_v4
devices: 4
devices_per_node: 4
bridged: true
nic_gbps_per_node: 80
fabric: tcp
host_memory: 880GiB
