# NVIDIA GeForce RTX 3090, 24 GB. The peak is with fp32 accumulation.
# Unverified: every figure.
device: rtx3090
driver_names: [NVIDIA GeForce RTX 3090]
platform: cuda
compute_capability: 8.6
devices: 1
devices_per_node: 8
memory: 24GiB
formats: [fp32, bf16, fp16]
fp32_tflops: 35.6  # unverified
tf32_tflops: 35.6  # half of the BF16 peak
bf16_tflops: 71
compute_units: 82
memory_gb_per_s: 936
link_gb_per_s: 31
topology: pcie
peer_to_peer: false
bridge_gb_per_s: 56.25
nic_gbps_per_node: 10
host_link_gb_per_s: 31
host_memory: 64GiB  # assumed
power_w: 350
gemm_efficiency: 0.92  # assumed
attention_efficiency: 0.8  # assumed

# Written by scripts/fit_priors.py.
sustained_share: 0.943
flash2_share: 1.0
grouped_share: 0.808
pcie_share: 0.521
nic_share: 0.691
