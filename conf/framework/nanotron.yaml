# Hugging Face's nanotron, as in the Ultra-Scale Playbook.
name: nanotron
version: commit 67c5ebb6
target: null
choices:
  cp: [1]
  vpp: [1]
  pp_schedule: [1f1b, gpipe]
  tp_overlap: [false]
  offload: [none]
  zero: [0, 1]
  shard_group: [null]
  attention_kernel: [flash, flash2]  # it calls flash-attn 2 either way
  recompute: [none, full]
  recompute_share: [1.0]
  fused_loss: [false]
  optimizer: [adamw]
  optimizer_in_backward: [false]
  precision: [fp32, bf16]
  compile: [false]
  expert_tp: [null]
  moe_dispatcher: [alltoall]
  sharding_backend: [null]
  sync_each_batch: [true]
  sharded_loading: [true]
  recompute_modules: [null]
  fp8_param_gather: [false]
  optimizer_state_dtype: [fp32]
  precision_aware_optimizer: [false]
  moe_overlap: [false]
  cuda_graphs: [false]
  loss_kernel: [in_place]
  token_rounding: [false]
usual:
  sequence_parallel: true
stage_split: weights
keeps_16_bit_gradients: true
in_place_loss: true
late_zero1_sum: true

# Written by scripts/fit_priors.py.
kernel_factor: 1.0
traffic_factor: 0.949
launch_us: 43.3
network_factor: 0.991
exposed_share: 0.582
time_error: 0.0938
memory_error: 0.194
