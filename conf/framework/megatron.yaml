# Megatron-LM and Megatron-Core 0.21, as an ordinary job runs them. megatron-bridge has NVIDIA's tuning.
name: megatron
version: Megatron-Core 0.21
target: megatron
aliases: [megatron-lm, megatron-core]
sharding: flat_buffers
choices:
  pp_schedule: [1f1b, interleaved]
  offload: [none, activations, optimizer, activations+optimizer]
  secondary_shard_group: [null]
  attention_kernel: [flash, flash1, flash2, flash3, flash4, cudnn, math]
  recompute: [none, attention, mlp, full]
  optimizer: [adamw, muon]
  optimizer_in_backward: [false]
  precision: [fp32, bf16, fp16, fp8, mxfp8, nvfp4]
  scaling: [tensorwise, blockwise]
  master_weights: [true]
  compile: [false]
  sharding_backend: [fsdp2]
  sync_each_batch: [true]
  loss_kernel: [in_place]
  token_rounding: [false]
needs:
  pp: {zero: [0, 1]}
  loss_kernel: {fused_loss: [true]}  # in_place is Transformer Engine's
  optimizer_state_dtype: {precision_aware_optimizer: [true]}
usual:
  sequence_parallel: true
  zero: 1
  balanced_muon: true  # the padded layout of its layer-wise optimizer
replicates_kv: true
vocab_multiple: 128
fused_elementwise: true
vendor_attention: true
layer_library: transformer_engine
fused_gradient_accumulation: true
in_place_loss: true
loss_kernel: in_place  # the exported --cross-entropy-loss-fusion keeps an fp32 softmax
tf32: true  # NVIDIA's containers turn it on

# Written by scripts/fit_priors.py.
kernel_factor: 0.908
traffic_factor: 1.03
launch_us: 62.1
network_factor: 1.11
exposed_share: 0.318
time_error: 0.0938
memory_error: 0.194
