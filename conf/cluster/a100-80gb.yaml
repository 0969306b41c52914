# NVIDIA A100 SXM, 80 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; memory bandwidth and NICs from NVIDIA AIConfigurator.
device: a100-80gb
platform: cuda
devices: 8
devices_per_node: 8
memory: 81920MiB
formats: [fp32, bf16]
bf16_tflops: 312
memory_gb_per_s: 2039
link_gb_per_s: 300
nic_gbps_per_node: 1600
