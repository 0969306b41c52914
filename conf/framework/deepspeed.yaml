# DeepSpeed 0.20, with the model code of Megatron-DeepSpeed.
name: deepspeed
version: DeepSpeed 0.20
target: deepspeed
aliases: [megatron-deepspeed]
choices:
  technique: [null]
  vpp: [1]
  pp_schedule: [1f1b]
  sequence_parallel: [false]
  shard_group: [null]
  recompute: [none, full]
  optimizer: [adamw, muon]
  optimizer_in_backward: [false]
  precision: [fp32, bf16, fp16]
  master_weights: [true]
  compile: [false]
  moe_dispatcher: [alltoall]
  sync_each_batch: [true]
  recompute_modules: [null]
  optimizer_state_dtype: [fp32]
  precision_aware_optimizer: [false]
  moe_overlap: [false]
  cuda_graphs: [false]
  sharding_backend: [deepspeed]
  token_rounding: [false]
needs:
  pp: {zero: [0, 1]}
  offload: {zero: [1, 2, 3]}
usual:
  grad_dtype: bf16
stage_split: even
vocab_multiple: 128
sharding: deepspeed
deepspeed_reduce_bucket: 500000000  # only the Hugging Face Trainer has "auto"
deepspeed_prefetch_bucket: 50000000
layer_library: megatron
fused_elementwise: true
in_place_loss: true
tf32: true  # NVIDIA's containers turn it on

# Written by scripts/fit_priors.py.
kernel_factor: 1.03
traffic_factor: 0.949
launch_us: 43.3
network_factor: 1.31
exposed_share: 0.318
time_error: 0.0938
memory_error: 0.194
