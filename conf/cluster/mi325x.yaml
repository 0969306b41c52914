# AMD Instinct MI325X, 256 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; ROCm documentation (CUs).
# Unverified: the exact memory, the NICs and the host link.
device: mi325x
driver_names: [AMD Instinct MI325X, AMD Instinct MI325X VF]
architecture: gfx942
platform: rocm
devices: 8
devices_per_node: 8
memory: 256GiB
formats: [fp32, bf16, fp16, fp8]
fp32_tflops: 163  # unverified
tf32_tflops: 653.5  # half of the BF16 peak
bf16_tflops: 1307
fp8_tflops: 2610
compute_units: 304
memory_gb_per_s: 6000
link_gb_per_s: 448
topology: mesh
nic_gbps_per_node: 3200
host_link_gb_per_s: 63
host_memory: 2TiB  # assumed
power_w: 1000
gemm_efficiency: 0.56  # just under its best published matmul
attention_efficiency: 0.33  # assumed

# Written by scripts/fit_priors.py.
sustained_share: 0.927
sustained_low_precision_share: 0.83
flash2_share: 0.57
grouped_share: 0.808
nic_share: 0.691
