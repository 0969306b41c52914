# Any other framework: a textbook one, with the overheads that suit all the others at once.
name: generic
version: no release in particular
target: null
usual:
  grad_dtype: bf16
replicates_kv: true
vocab_multiple: 64
in_place_loss: true

# Written by scripts/fit_priors.py.
kernel_factor: 1.0
traffic_factor: 0.95
launch_us: 43.2
network_factor: 1.07
exposed_share: 0.319
time_error: 0.132
memory_error: 0.252
