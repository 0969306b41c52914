# NVIDIA V100 SXM2, 32 GB.
# Source: llm.c (peak), NeuSight (SMs, bandwidth), Stas Bekman, Machine Learning Engineering Open
# Book.
# Unverified: the exact memory, the topology, the NIC, the host link and power.
device: v100
driver_names: [Tesla V100-SXM2-32GB, Tesla V100-SXM2-32GB-LS]
platform: cuda
compute_capability: 7.0
devices: 8
devices_per_node: 8
memory: 32GiB
formats: [fp32, fp16]
fp32_tflops: 15.7  # unverified
bf16_tflops: 125
compute_units: 80
memory_gb_per_s: 900
link_gb_per_s: 150
topology: switch
nic_gbps_per_node: 100
host_link_gb_per_s: 16
host_memory: 512GiB  # assumed
power_w: 300
gemm_efficiency: 0.674
attention_efficiency: 0.3  # assumed: FlashAttention does not run on it

# Written by scripts/fit_priors.py.
sustained_share: 0.883
flash2_share: 1.0
grouped_share: 0.808
nic_share: 0.691
