# NVIDIA GH200, 96 GB, beside 480 GB of host memory.
# Source: Stas Bekman, Machine Learning Engineering Open Book; public driver output;
# mag-/gpu_benchmark (best matmul). A node is one module. The links are those of a node that has
# four.
# Unverified: the SMs, power, the links, the node size and the NIC, which vary.
device: gh200
driver_names: [NVIDIA GH200 480GB]
platform: cuda
compute_capability: 9.0
devices: 1
devices_per_node: 1
memory: 97871MiB
formats: [fp32, bf16, fp16, fp8]
blockwise_fp8: true
fp32_tflops: 67
tf32_tflops: 494.5
bf16_tflops: 989
fp8_tflops: 1979
compute_units: 132
memory_gb_per_s: 4000
link_gb_per_s: 450
topology: mesh
nic_gbps_per_node: 200
host_link_gb_per_s: 450
host_memory: 480GB
power_w: 900
gemm_efficiency: 0.8  # 0.93 of its best published matmul, 852.5 TFLOPS
gemm_latency_us: 2.53  # assumed: that of the h100
attention_efficiency: 0.652  # assumed: that of the h100

# Written by scripts/fit_priors.py.
sustained_share: 0.798
sustained_low_precision_share: 0.802
flash2_share: 0.491
grouped_share: 0.808
nic_share: 0.691
