# PyTorch's torchtitan, 0.3 and 0.4.
name: torchtitan
version: torchtitan 0.3 and 0.4
target: torchtitan
sharding: fsdp2
pipeline_runtime: torch
loss_kernel: chunked_backward
expandable_segments: true
choices:
  offload: [none, parameters, optimizer+parameters]
  zero: [0, 2, 3]
  secondary_shard_group: [null]
  attention_kernel: [flash, flash2, flash3, flash4, flex]
  recompute: [none, selective, full]
  recompute_share: [1.0]
  fused_norm: [true]
  optimizer: [adamw, muon]
  optimizer_in_backward: [false]
  precision: [fp32, bf16, fp8, mxfp8, nvfp4]
  scaling: [tensorwise, rowwise]
  expert_kernel: [grouped]
  moe_dispatcher: [alltoall, deepep, hybridep]
  sharding_backend: [fsdp2]
  sync_each_batch: [true]
  sharded_loading: [true]
  dp_overlap: [true]
  recompute_modules: [null]
  fp8_param_gather: [false]
  optimizer_state_dtype: [fp32, bf16]
  precision_aware_optimizer: [false]
  moe_overlap: [false]
  loss_kernel: [fp32, chunked]
  token_rounding: [false]
needs:
  tp_overlap: {compile: [true]}
usual:
  sequence_parallel: true
  zero: 3
  recompute: selective
stage_split: blocks
tied_pipelines: false
casts_weights: true
keeps_gathered_inputs: true

# Written by scripts/fit_priors.py.
kernel_factor: 1.07
traffic_factor: 0.84
launch_us: 45.7
network_factor: 1.19
exposed_share: 0.318
time_error: 0.0938
memory_error: 0.194
