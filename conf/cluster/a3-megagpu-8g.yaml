# Google Cloud: 8 x h100, 1600 Gb/s of GPUDirect-TCPXO.
# Source: Cyclenerd/google-cloud-pricing-cost-calculator;
# Cyclenerd/google-cloud-compute-machine-types.
device: h100
name: a3-megagpu-8g
devices: 8
devices_per_node: 8
nic_gbps_per_node: 1600  # without the host's own NICs
fabric: tcpxo
host_memory: 1872GiB
