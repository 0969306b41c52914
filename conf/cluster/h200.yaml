# NVIDIA H200 SXM, 141 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; memory from public nvidia-smi output.
device: h200
platform: cuda
devices: 8
devices_per_node: 8
memory: 143771MiB
formats: [fp32, bf16]
bf16_tflops: 989
memory_gb_per_s: 4800
link_gb_per_s: 450
nic_gbps_per_node: 3200
