# NVIDIA GeForce RTX 4060, 8 GB. The peak is with fp32 accumulation.
# Source: derived from llm.c (peaks, SMs); public specifications (bandwidth).
# Unverified: the exact memory, the links and power.
device: rtx4060
driver_names: [NVIDIA GeForce RTX 4060]
platform: cuda
compute_capability: 8.9
devices: 1
devices_per_node: 2
memory: 8188MiB
formats: [fp32, bf16, fp16, fp8]
fp32_tflops: 15.1  # unverified
tf32_tflops: 15.1  # half of the BF16 peak
bf16_tflops: 30.2
fp8_tflops: 60.5
compute_units: 24
memory_gb_per_s: 272
link_gb_per_s: 16
topology: pcie
peer_to_peer: false
nic_gbps_per_node: 1
host_link_gb_per_s: 16
host_memory: 32GiB  # assumed
power_w: 115
gemm_efficiency: 0.95  # assumed
attention_efficiency: 0.85  # assumed

# Written by scripts/fit_priors.py.
sustained_share: 0.943
sustained_low_precision_share: 0.946
flash2_share: 1.0
grouped_share: 0.808
pcie_share: 0.521
nic_share: 0.691
