# Google Cloud: 1 x a100-40gb, 24 Gb/s of TCP.
# Source: Cyclenerd/google-cloud-pricing-cost-calculator;
# Cyclenerd/google-cloud-compute-machine-types.
device: a100-40gb
name: a2-highgpu-1g
devices: 1
devices_per_node: 1
nic_gbps_per_node: 24
fabric: tcp
host_memory: 85GiB
