# NVIDIA GB300 NVL72, 288 GB a GPU.
# Source: Stas Bekman, Machine Learning Engineering Open Book; NVIDIA AIConfigurator (memory, racks,
# NICs).
# Unverified: the SMs.
device: gb300
driver_names: [NVIDIA GB300]
platform: cuda
compute_capability: 10.3
devices: 4
devices_per_node: 4
memory: 284208MiB
formats: [fp32, bf16, fp16, fp8, mxfp8, mxfp4, nvfp4]
fp32_tflops: 80  # unverified
tf32_tflops: 1250  # half of the BF16 peak
bf16_tflops: 2500
fp8_tflops: 5000
fp4_tflops: 15000
compute_units: 152
memory_gb_per_s: 8000
link_gb_per_s: 900
topology: reducing_switch
link_domain: 72
nic_gbps_per_node: 3200
host_link_gb_per_s: 450
host_memory: 960GB  # assumed
power_w: 1400
gemm_efficiency: 0.773
gemm_latency_us: 2.42
attention_efficiency: 0.546
link_efficiency: 0.658
link_latency_us: 22.7

# Written by scripts/fit_priors.py.
sustained_share: 0.8
sustained_low_precision_share: 0.912
flash2_share: 0.249
grouped_share: 0.808
nic_share: 0.691
