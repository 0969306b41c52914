# NVIDIA B200, 180 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; public nvidia-smi output (memory).
# Unverified: the host link.
device: b200
driver_names: [NVIDIA B200]
platform: cuda
compute_capability: 10.0
devices: 8
devices_per_node: 8
memory: 183359MiB
formats: [fp32, bf16, fp16, fp8, mxfp8, mxfp4, nvfp4]
fp32_tflops: 75  # unverified
tf32_tflops: 1125  # half of the BF16 peak
bf16_tflops: 2250
fp8_tflops: 4500
fp4_tflops: 9000
compute_units: 148
memory_gb_per_s: 8000
link_gb_per_s: 900
topology: reducing_switch
nic_gbps_per_node: 3200
host_link_gb_per_s: 63
host_memory: 2TiB  # assumed
power_w: 1000
gemm_efficiency: 0.701
gemm_latency_us: 2.34
attention_efficiency: 0.445
link_efficiency: 0.643
link_latency_us: 23.0

# Written by scripts/fit_priors.py.
sustained_share: 0.8
sustained_low_precision_share: 0.912
flash2_share: 0.249
grouped_share: 0.808
nic_share: 0.691
