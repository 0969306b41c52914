# Azure: 8 x mi300x, 3200 Gb/s of InfiniBand.
# Source: Azure/azurehpc-health-checks.
device: mi300x
name: Standard_ND96isr_MI300X_v5
devices: 8
devices_per_node: 8
nic_gbps_per_node: 3200
fabric: infiniband
host_memory: 1870GiB  # as the operating system sees it
