# The trainer that ships with autotune: torch's FSDP2 and DTensor.
# It has no GPU runs, so it takes the overheads that all the other frameworks share.
name: native
version: torch 2.13
target: native
model_code: native
sharding: fsdp2
pipeline_runtime: torch
context_parallel: all_to_all
loss_kernel: chunked
expandable_segments: true
offload_runtime: per_tensor
stage_split: flops
tp_across_nodes: false
casts_weights: true
keeps_gathered_inputs: true

# Written by scripts/fit_priors.py.
kernel_factor: 1.0
traffic_factor: 0.949
launch_us: 45.7
network_factor: 1.08
exposed_share: 0.318
time_error: 0.122
memory_error: 0.194
