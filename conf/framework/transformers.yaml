# The Hugging Face Trainer and TRL, under Accelerate.
name: transformers
target: transformers
aliases: [hf-trainer]
model_code: transformers
rl_sharding: fsdp2
choices:
  tp: [1]
  cp: [1]
  pp: [1]
  ep: [1]
  secondary_shard_group: [null]
  recompute: [none, full]
  recompute_share: [1.0]
  optimizer: [adamw, adamw8bit, galore, galore8bit]
  precision: [fp32, bf16, fp16, fp8]
  token_rounding: [false]
usual:
  fused_norm: false
casts_weights: true
fused_optimizer: false

# Written by scripts/fit_priors.py.
kernel_factor: 1.09
traffic_factor: 0.788
launch_us: 39.3
network_factor: 1.44
exposed_share: 0.946
activation_factor: 1.21
time_error: 0.178
memory_error: 0.223
