# Azure: 1 x a100-80gb-pcie, 20 Gb/s of TCP.
# Source: MicrosoftDocs/azure-compute-docs.
device: a100-80gb-pcie
name: Standard_NC24ads_A100_v4
devices: 1
devices_per_node: 1
nic_gbps_per_node: 20
fabric: tcp
host_memory: 220GiB
