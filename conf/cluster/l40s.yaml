# NVIDIA L40S, 48 GB, on PCIe.
# Source: Stas Bekman, Machine Learning Engineering Open Book; NVIDIA AIConfigurator (memory).
# Unverified: the node size and the NIC, which vary. PCIe servers can be far slower than this.
device: l40s
driver_names: [NVIDIA L40S]
platform: cuda
compute_capability: 8.9
devices: 8
devices_per_node: 8
memory: 46068MiB
formats: [fp32, bf16, fp16, fp8]
fp32_tflops: 91.6  # unverified
tf32_tflops: 181  # half of the BF16 peak
bf16_tflops: 362
fp8_tflops: 733
compute_units: 142
memory_gb_per_s: 864
link_gb_per_s: 31
topology: pcie
nic_gbps_per_node: 200
host_link_gb_per_s: 31
host_memory: 1TiB  # assumed
power_w: 350
gemm_efficiency: 0.612
gemm_latency_us: 0.366
attention_efficiency: 0.638

# Written by scripts/fit_priors.py.
sustained_share: 0.943
sustained_low_precision_share: 0.946
flash2_share: 1.0
grouped_share: 0.808
pcie_share: 0.521
nic_share: 0.691
