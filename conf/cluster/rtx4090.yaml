# NVIDIA GeForce RTX 4090, 24 GB. The peak is with fp32 accumulation.
# Source: llm.c (peaks, SMs); public nvidia-smi output and specifications; mag-/gpu_benchmark (best
# matmul).
# Unverified: power, and the links.
device: rtx4090
driver_names: [NVIDIA GeForce RTX 4090]
platform: cuda
compute_capability: 8.9
devices: 1
devices_per_node: 8
memory: 24564MiB
formats: [fp32, bf16, fp16, fp8]
fp32_tflops: 82.6  # unverified
tf32_tflops: 82.6  # half of the BF16 peak
bf16_tflops: 165.2
fp8_tflops: 330.3
compute_units: 128
memory_gb_per_s: 1008
link_gb_per_s: 31
topology: pcie
peer_to_peer: false
nic_gbps_per_node: 10
host_link_gb_per_s: 31
host_memory: 64GiB  # assumed
power_w: 450
gemm_efficiency: 1.0  # cards run above the reference clock
attention_efficiency: 0.85  # assumed

# Written by scripts/fit_priors.py.
sustained_share: 0.943
sustained_low_precision_share: 0.946
flash2_share: 1.0
grouped_share: 0.808
pcie_share: 0.521
nic_share: 0.691
