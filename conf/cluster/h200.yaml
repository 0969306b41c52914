# NVIDIA H200 SXM, 141 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; public nvidia-smi output (memory).
device: h200
driver_names: [NVIDIA H200]
platform: cuda
compute_capability: 9.0
devices: 8
devices_per_node: 8
memory: 143771MiB
formats: [fp32, bf16, fp16, fp8]
blockwise_fp8: true
fp32_tflops: 67  # unverified
tf32_tflops: 494.5  # half of the BF16 peak
bf16_tflops: 989
fp8_tflops: 1979
compute_units: 132
memory_gb_per_s: 4800
link_gb_per_s: 450
topology: reducing_switch
nic_gbps_per_node: 3200
host_link_gb_per_s: 63
host_memory: 2TiB  # assumed
power_w: 700
gemm_efficiency: 0.804
gemm_latency_us: 2.56
attention_efficiency: 0.649
link_efficiency: 0.761
link_latency_us: 17.0

# Written by scripts/fit_priors.py.
sustained_share: 0.798
sustained_low_precision_share: 0.802
flash2_share: 0.491
grouped_share: 0.808
nic_share: 0.691
