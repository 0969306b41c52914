# Google Cloud: 8 x a100-40gb, 100 Gb/s of TCP.
# Source: Cyclenerd/google-cloud-pricing-cost-calculator;
# Cyclenerd/google-cloud-compute-machine-types.
device: a100-40gb
name: a2-highgpu-8g
devices: 8
devices_per_node: 8
nic_gbps_per_node: 100
fabric: tcp
host_memory: 680GiB
