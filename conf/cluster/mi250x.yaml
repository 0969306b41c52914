# AMD Instinct MI250X. A device is one of its two dies, with 64 GB, as on Frontier.
# Source: Stas Bekman, Machine Learning Engineering Open Book; the OLCF Frontier user guide. A die
# has 200 GB/s to its twin and 50-100 to some others.
# Unverified: the exact memory, and the mean link rate.
device: mi250x
driver_names: [AMD Instinct MI250X, AMD Instinct MI250X/MI250]
architecture: gfx90a
platform: rocm
devices: 8
devices_per_node: 8
memory: 64GiB
formats: [fp32, bf16, fp16]
fp32_tflops: 47.9  # unverified
bf16_tflops: 191.5
compute_units: 110
memory_gb_per_s: 1600
link_gb_per_s: 100
twin_gb_per_s: 200
topology: switch
nic_gbps_per_node: 800
host_link_gb_per_s: 36
host_memory: 512GiB  # assumed
power_w: 280
gemm_efficiency: 0.594
attention_efficiency: 0.35  # assumed

# Written by scripts/fit_priors.py.
sustained_share: 0.927
flash2_share: 0.57
grouped_share: 0.808
nic_share: 0.691
