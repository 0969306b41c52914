# Azure: 8 x a100-40gb, 1600 Gb/s of InfiniBand.
# Source: Azure/azurehpc-health-checks.
# Unverified: the device.
device: a100-40gb
name: Standard_ND96asr_v4
devices: 8
devices_per_node: 8
nic_gbps_per_node: 1600
fabric: infiniband
host_memory: 886GiB  # as the operating system sees it
