# HYPOTHETICAL: this describes no product. It is a cluster of small dies, which is the idea known as
# Lite-GPU.
#
# No figure here is from that work. Each is derived from our h100 preset, or is our own assumption.
# The cost model leaves out yield, price, cooling and the smaller reach of a failure.
device: lite-gpu
name: hypothetical small dies
platform: cuda
formats: [fp32, bf16, fp16, fp8]
blockwise_fp8: true

# Four dies stand for each GPU of a node of eight H100s.
devices: 32
devices_per_node: 32

# Assumed: a quarter of an H100.
memory: 20390MiB
memory_gb_per_s: 837.5
compute_units: 33
fp32_tflops: 16.75
tf32_tflops: 123.625
bf16_tflops: 247.25
fp8_tflops: 494.75
power_w: 175

# Assumed: a quarter of an H100's links for each die, all 32 on one switch, and the same node.
link_gb_per_s: 112.5
host_link_gb_per_s: 15.75
topology: reducing_switch
nic_gbps_per_node: 3200
host_memory: 2TiB

# Assumed: the H100's efficiencies and latencies.
gemm_efficiency: 0.799
gemm_latency_us: 2.53
attention_efficiency: 0.652
link_efficiency: 0.734
link_latency_us: 16.4
sustained_share: 0.798
sustained_low_precision_share: 0.802
flash2_share: 0.491
grouped_share: 0.808
nic_share: 0.691
