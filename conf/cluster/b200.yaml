# NVIDIA B200, 180 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; memory from public nvidia-smi output.
device: b200
platform: cuda
devices: 8
devices_per_node: 8
memory: 183359MiB
formats: [fp32, bf16]
bf16_tflops: 2250
memory_gb_per_s: 8000
link_gb_per_s: 900
nic_gbps_per_node: 3200
