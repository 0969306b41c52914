# AWS: 8 x rtx-pro-6000, 1600 Gb/s of EFA.
# Source: EC2's instance descriptions, as getmoto/moto 5.2.7 holds them.
device: rtx-pro-6000
name: g7e.48xlarge
devices: 8
devices_per_node: 8
# These are the Server Edition's, from NVIDIA AIConfigurator.
tf32_tflops: 233.9
bf16_tflops: 467.8
fp8_tflops: 935.6
fp4_tflops: 1871.2
memory_gb_per_s: 1597  # unverified
nic_gbps_per_node: 1600
fabric: efa
host_memory: 2048GiB
