# Megatron-Core as NVIDIA's performance recipes run it, in Megatron Bridge and NeMo. They turn on
# what an ordinary Megatron-LM job leaves off.
extends: megatron
name: megatron-bridge
version: Megatron Bridge 0.8
target: megatron-bridge
aliases: [nemo]
usual:
  moe_dispatcher: flex
  tp_overlap: true
  loss_kernel: in_place
  fused_loss: true
  grad_dtype: bf16
  fp8_param_gather: true
  moe_overlap: true
  cuda_graphs: true
  balanced_muon: false  # Bridge's default is the compact layout
expandable_segments: true

# Written by scripts/fit_priors.py.
kernel_factor: 0.926
traffic_factor: 1.34
launch_us: 59.5
network_factor: 1.11
exposed_share: 0.318
time_error: 0.0938
memory_error: 0.194
