# The Hugging Face Trainer, under Accelerate.
name: transformers
tool: transformers
version: Transformers 5.27
target: transformers
aliases: [hf-trainer]
model_code: transformers
loss_kernel: liger
shards_logits: false  # its tp plan gathers the output of lm_head
sharding: fsdp2
rl_sharding: fsdp2
choices:
  technique: [null]
  pp: [1]
  ep: [1]
  expert_tp: [null]
  moe_dispatcher: [alltoall]
  secondary_shard_group: [null]
  recompute_modules: [null]
  recompute: [none, full]
  recompute_share: [1.0]
  optimizer: [adamw, adamw8bit, galore, galore8bit]
  precision: [fp32, bf16, fp16, fp8]
  fp8_param_gather: [false]
  optimizer_state_dtype: [fp32]
  precision_aware_optimizer: [false]
  moe_overlap: [false]
  cuda_graphs: [false]
  token_rounding: [false]
usual:
  sync_each_batch: false
  fused_norm: false
casts_weights: true
fused_optimizer: true  # its default is adamw_torch_fused from torch 2.8

# Written by scripts/fit_priors.py.
kernel_factor: 0.943
traffic_factor: 1.14
launch_us: 10.0
network_factor: 1.08
exposed_share: 0.318
time_error: 0.0938
memory_error: 0.194
