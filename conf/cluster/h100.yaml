# NVIDIA H100 SXM, 80 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; memory from public nvidia-smi output.
device: h100
platform: cuda
devices: 8
devices_per_node: 8
memory: 81559MiB
formats: [fp32, bf16]
bf16_tflops: 989
memory_gb_per_s: 3350
link_gb_per_s: 450
nic_gbps_per_node: 3200
