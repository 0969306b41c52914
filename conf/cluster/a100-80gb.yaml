# NVIDIA A100 SXM, 80 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; NVIDIA AIConfigurator (bandwidth,
# NICs).
device: a100-80gb
driver_names: [NVIDIA A100-SXM4-80GB]
platform: cuda
compute_capability: 8.0
devices: 8
devices_per_node: 8
memory: 80GiB
formats: [fp32, bf16, fp16]
fp32_tflops: 19.5  # unverified
tf32_tflops: 156  # half of the BF16 peak
bf16_tflops: 312
compute_units: 108
memory_gb_per_s: 2039
link_gb_per_s: 300
topology: switch
nic_gbps_per_node: 1600
host_link_gb_per_s: 31
host_memory: 2TiB  # assumed
power_w: 400
gemm_efficiency: 0.799
gemm_latency_us: 4.93
attention_efficiency: 0.66
link_efficiency: 0.7
link_latency_us: 31.4

# Written by scripts/fit_priors.py.
sustained_share: 0.943
flash2_share: 1.0
grouped_share: 0.808
nic_share: 0.691
