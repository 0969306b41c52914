# Azure: 8 x h200, 3200 Gb/s of InfiniBand.
# Source: Azure/azurehpc-health-checks.
device: h200
name: Standard_ND96isr_H200_v5
devices: 8
devices_per_node: 8
nic_gbps_per_node: 3200
fabric: infiniband
host_memory: 1821GiB  # as the operating system sees it
