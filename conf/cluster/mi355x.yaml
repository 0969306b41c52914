# AMD Instinct MI355X, 288 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book.
# Unverified: the exact memory, MX support, the NICs and the host link.
device: mi355x
driver_names: [AMD Instinct MI355X, AMD Instinct MI355X VF]
architecture: gfx950
platform: rocm
devices: 8
devices_per_node: 8
memory: 288GiB
formats: [fp32, bf16, fp16, fp8, mxfp8, mxfp4]
fp32_tflops: 157  # unverified
bf16_tflops: 2517
fp8_tflops: 5000
fp4_tflops: 10100
compute_units: 256
memory_gb_per_s: 8000
link_gb_per_s: 535.5
topology: mesh
nic_gbps_per_node: 3200
host_link_gb_per_s: 63
host_memory: 2TiB  # assumed
power_w: 1400
gemm_efficiency: 0.515
gemm_latency_us: 10.7
attention_efficiency: 0.35  # assumed

# Written by scripts/fit_priors.py.
sustained_share: 0.927
sustained_low_precision_share: 0.83
flash2_share: 0.57
grouped_share: 0.808
nic_share: 0.691
