# NVIDIA GB200 NVL72, 186 GB a GPU.
# Source: Stas Bekman, Machine Learning Engineering Open Book; NVIDIA AIConfigurator (memory,
# racks).
# Unverified: the SMs and the NICs.
device: gb200
driver_names: [NVIDIA GB200]
platform: cuda
compute_capability: 10.0
devices: 4
devices_per_node: 4
memory: 189471MiB
formats: [fp32, bf16, fp16, fp8, mxfp8, mxfp4, nvfp4]
fp32_tflops: 80  # unverified
tf32_tflops: 1250  # half of the BF16 peak
bf16_tflops: 2500
fp8_tflops: 5000
fp4_tflops: 10000
compute_units: 152
memory_gb_per_s: 8000
link_gb_per_s: 900
topology: reducing_switch
link_domain: 72
nic_gbps_per_node: 1600
host_link_gb_per_s: 450
host_memory: 960GB  # assumed
power_w: 1200
gemm_efficiency: 0.678
gemm_latency_us: 2.27
attention_efficiency: 0.413
link_efficiency: 0.642
link_latency_us: 23.6

# Written by scripts/fit_priors.py.
sustained_share: 0.8
sustained_low_precision_share: 0.912
flash2_share: 0.249
grouped_share: 0.808
nic_share: 0.691
