# The trainer that ships with autotune: torch's FSDP2 and DTensor.
# It has no GPU runs, so it takes the generic profile's time overheads.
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
activation_factor: 1.0
memory_error: 0.2  # assumed: the tensors are known, but not what a GPU's allocator adds

# Written by scripts/fit_priors.py.
kernel_factor: 1.09
traffic_factor: 0.816
launch_us: 38.9
network_factor: 1.12
exposed_share: 0.946
time_error: 0.219
