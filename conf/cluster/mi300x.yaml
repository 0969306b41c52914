# AMD Instinct MI300X, 192 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; ROCm documentation (CUs); public
# driver output (memory); AMD's ZAYA1 post (NICs).
# Unverified: the host link.
device: mi300x
driver_names: [AMD Instinct MI300X, AMD Instinct MI300X VF]
architecture: gfx942
platform: rocm
devices: 8
devices_per_node: 8
memory: 196592MiB
formats: [fp32, bf16, fp16, fp8]
fp32_tflops: 163  # unverified
tf32_tflops: 653.5  # half of the BF16 peak
bf16_tflops: 1307
fp8_tflops: 2610
compute_units: 304
memory_gb_per_s: 5300
link_gb_per_s: 448
topology: mesh
nic_gbps_per_node: 3200
host_link_gb_per_s: 63
host_memory: 2TiB  # assumed
power_w: 750
gemm_efficiency: 0.48  # just under its best published matmul
attention_efficiency: 0.3  # assumed
link_efficiency: 0.699
link_latency_us: 14.1

# Written by scripts/fit_priors.py.
sustained_share: 0.927
sustained_low_precision_share: 0.83
flash2_share: 0.57
grouped_share: 0.808
nic_share: 0.691
