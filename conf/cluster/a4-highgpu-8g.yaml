# Google Cloud: 8 x b200, 3200 Gb/s of RoCE.
# Source: Google Cloud's accelerator-optimized machine pages, as quoted in public repositories.
# Unverified: the fabric.
device: b200
name: a4-highgpu-8g
devices: 8
devices_per_node: 8
nic_gbps_per_node: 3200  # without the host's own NICs
fabric: roce
host_memory: 3968GiB
