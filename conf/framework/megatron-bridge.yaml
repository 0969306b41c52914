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
kernel_factor: 0.954
traffic_factor: 1.27
launch_us: 58.4
network_factor: 1.12
exposed_share: 0.334
time_error: 0.11
memory_error: 0.23
