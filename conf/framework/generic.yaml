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
traffic_factor: 0.949
launch_us: 45.7
network_factor: 1.08
exposed_share: 0.318
time_error: 0.122
memory_error: 0.252
