# Megatron-Core as NVIDIA's performance recipes run it, in Megatron Bridge and NeMo. They turn on
# what an ordinary Megatron-LM job leaves off.
extends: megatron
name: megatron-bridge
version: Megatron Bridge 26.08
aliases: [nemo]
usual:
  moe_dispatcher: flex
  tp_overlap: true
  loss_kernel: in_place
  grad_dtype: bf16
  fp8_param_gather: true
  moe_overlap: true
  cuda_graphs: true
expandable_segments: true

# Written by scripts/fit_priors.py.
kernel_factor: 1.02
traffic_factor: 0.709
launch_us: 41.7
network_factor: 0.88
exposed_share: 0.697
time_error: 0.159
memory_error: 0.277
