# Apple M2 Ultra with 76 GPU cores and 192 GB, of which the GPU gets three quarters.
# Source: huggingface.js (peak, memory); public specifications (bandwidth).
# Unverified: the GPU's share of the memory, BF16, the NIC and power.
device: m2-ultra
platform: mps
devices: 1
devices_per_node: 1
memory: 144GiB
formats: [fp32, bf16, fp16]
fp32_tflops: 27.2  # unverified
bf16_tflops: 27.2
compute_units: 76
memory_gb_per_s: 800
nic_gbps_per_node: 10
power_w: 295
gemm_efficiency: 0.75  # assumed
attention_efficiency: 0.5  # assumed

# Written by scripts/fit_priors.py.
sustained_share: 0.883
flash2_share: 1.0
grouped_share: 0.808
nic_share: 0.691
