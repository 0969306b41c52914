# Google Cloud: 8 x h200, 3200 Gb/s of RoCE.
# Source: Google Cloud's accelerator-optimized machine pages, as quoted in public repositories.
# Unverified: the fabric.
device: h200
name: a3-ultragpu-8g
devices: 8
devices_per_node: 8
nic_gbps_per_node: 3200
fabric: roce
host_memory: 2952GiB
