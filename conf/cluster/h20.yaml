# NVIDIA H20, 96 GB.
# Source: Tom's Hardware; torchtitan (peak); public driver output; public specifications. Its tensor
# cores are cut down, as the L40's are, and so are easy to keep busy.
# Unverified: the node size and the NIC, which vary.
device: h20
driver_names: [NVIDIA H20]
platform: cuda
compute_capability: 9.0
devices: 8
devices_per_node: 8
memory: 97871MiB
formats: [fp32, bf16, fp16, fp8]
blockwise_fp8: true
fp32_tflops: 44
tf32_tflops: 74
bf16_tflops: 148
fp8_tflops: 296
compute_units: 78
memory_gb_per_s: 4000
link_gb_per_s: 450
topology: reducing_switch
nic_gbps_per_node: 1600
host_link_gb_per_s: 63
host_memory: 2TiB  # assumed
power_w: 400
gemm_efficiency: 0.88  # assumed: that of the l40
attention_efficiency: 0.73  # assumed
link_efficiency: 0.734  # assumed: that of the h100
link_latency_us: 16.4  # assumed: that of the h100

# Written by scripts/fit_priors.py.
sustained_share: 0.798
sustained_low_precision_share: 0.802
flash2_share: 0.491
grouped_share: 0.808
nic_share: 0.691
