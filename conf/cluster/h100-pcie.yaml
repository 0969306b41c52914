# NVIDIA H100 PCIe, 80 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; llm.c (SMs); NVIDIA AIConfigurator
# (power); mag-/gpu_benchmark (best matmul).
# Unverified: the node size and the NIC, which vary.
device: h100-pcie
driver_names: [NVIDIA H100 PCIe]
platform: cuda
compute_capability: 9.0
devices: 8
devices_per_node: 8
memory: 81559MiB
formats: [fp32, bf16, fp16, fp8]
blockwise_fp8: true
fp32_tflops: 51  # unverified
tf32_tflops: 378  # half of the BF16 peak
bf16_tflops: 756
fp8_tflops: 1513
compute_units: 114
memory_gb_per_s: 2000
link_gb_per_s: 63
topology: pcie
bridge_gb_per_s: 300  # unverified
nic_gbps_per_node: 400
host_link_gb_per_s: 63
host_memory: 1TiB  # assumed
power_w: 350
gemm_efficiency: 0.64  # just under its best published matmul
attention_efficiency: 0.55  # assumed

# Written by scripts/fit_priors.py.
sustained_share: 0.798
sustained_low_precision_share: 0.802
flash2_share: 0.491
grouped_share: 0.808
pcie_share: 0.521
nic_share: 0.691
