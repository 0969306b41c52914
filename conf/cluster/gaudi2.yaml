# Intel Gaudi 2, 96 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book.
# Unverified: the exact memory and the host link.
device: gaudi2
platform: hpu
devices: 8
devices_per_node: 8
memory: 96GiB
formats: [fp32, bf16, fp8]
bf16_tflops: 432
fp8_tflops: 865
memory_gb_per_s: 2460
link_gb_per_s: 262.5
topology: mesh
nic_gbps_per_node: 2400
host_link_gb_per_s: 31
host_memory: 1TiB  # assumed
power_w: 600
gemm_efficiency: 0.9  # just under its best published matmul
attention_efficiency: 0.45  # assumed

# Written by scripts/fit_priors.py.
sustained_share: 0.883
sustained_low_precision_share: 0.887
flash2_share: 1.0
grouped_share: 0.808
nic_share: 0.691
