# Google Cloud: 8 x h100, 800 Gb/s of GPUDirect-TCPX.
# Source: Cyclenerd/google-cloud-pricing-cost-calculator;
# Cyclenerd/google-cloud-compute-machine-types.
device: h100
name: a3-highgpu-8g
devices: 8
devices_per_node: 8
nic_gbps_per_node: 800  # without the host's own NICs
fabric: tcpx
host_memory: 1872GiB
