# NVIDIA B300, 288 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; NVIDIA AIConfigurator (memory, host
# link). Some parts have 152 SMs.
device: b300
driver_names: [NVIDIA B300, NVIDIA B300 SXM6 AC]
platform: cuda
compute_capability: 10.3
devices: 8
devices_per_node: 8
memory: 275040MiB
formats: [fp32, bf16, fp16, fp8, mxfp8, mxfp4, nvfp4]
fp32_tflops: 75  # unverified
tf32_tflops: 1125  # half of the BF16 peak
bf16_tflops: 2250
fp8_tflops: 4500
fp4_tflops: 12600
compute_units: 148
memory_gb_per_s: 8000
link_gb_per_s: 900
topology: reducing_switch
nic_gbps_per_node: 6400
host_link_gb_per_s: 121
host_memory: 2TiB  # assumed
power_w: 1000
gemm_efficiency: 0.746
gemm_latency_us: 2.11
attention_efficiency: 0.567
link_efficiency: 0.65
link_latency_us: 21.1

# Written by scripts/fit_priors.py.
sustained_share: 0.8
sustained_low_precision_share: 0.912
flash2_share: 0.249
grouped_share: 0.808
nic_share: 0.691
