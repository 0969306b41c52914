# Intel Gaudi 3, 128 GB. FP8 is no faster than BF16.
# Source: Stas Bekman, Machine Learning Engineering Open Book.
# Unverified: the exact memory and the host link.
device: gaudi3
platform: hpu
devices: 8
devices_per_node: 8
memory: 128GiB
formats: [fp32, bf16, fp8]
bf16_tflops: 1677
fp8_tflops: 1677
memory_gb_per_s: 3700
link_gb_per_s: 525
topology: mesh
nic_gbps_per_node: 4800
host_link_gb_per_s: 63
host_memory: 2TiB  # assumed
power_w: 900
gemm_efficiency: 0.69  # just under its best published matmul
attention_efficiency: 0.35  # assumed

# Written by scripts/fit_priors.py.
sustained_share: 0.883
sustained_low_precision_share: 0.887
flash2_share: 1.0
grouped_share: 0.808
nic_share: 0.691
