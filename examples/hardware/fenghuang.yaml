# HYPOTHETICAL: this describes no product. Its GPUs have little memory of their own and share a pool
# of remote memory, which is the idea known as FengHuang.
#
# No figure here is from that work. Each is our h200 preset's, or is our own assumption.
# The pool is described as the host's memory, so a recipe uses it by offloading. The cost model
# leaves out paging of single tensors, the pool's latency, and collectives through the pool.
device: fenghuang
name: hypothetical pooled memory
platform: cuda
formats: [fp32, bf16, fp16, fp8]
blockwise_fp8: true
devices: 8
devices_per_node: 8

# Assumed: 24 GiB on each GPU, and a pool about as large as the memory of eight H200s, which each
# GPU reaches at 4 TB/s.
memory: 24GiB
host_memory: 1152GiB
host_link_gb_per_s: 4000
# Assumed: an offloaded optimizer steps at half of the eight links' rate, as it could if the GPUs
# ran it. With a host's CPUs it would be far slower: try cluster.host_memory_gb_per_s=[200,16000].
host_memory_gb_per_s: 16000

# An H200's.
memory_gb_per_s: 4800
compute_units: 132
fp32_tflops: 67
tf32_tflops: 494.5
bf16_tflops: 989
fp8_tflops: 1979
power_w: 700
link_gb_per_s: 450
topology: reducing_switch
nic_gbps_per_node: 3200

# Assumed: the H200's efficiencies and latencies.
gemm_efficiency: 0.804
gemm_latency_us: 2.56
attention_efficiency: 0.649
link_efficiency: 0.761
link_latency_us: 17.0
sustained_share: 0.798
sustained_low_precision_share: 0.802
flash2_share: 0.491
grouped_share: 0.808
nic_share: 0.691
