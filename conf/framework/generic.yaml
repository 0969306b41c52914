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
kernel_factor: 1.09
traffic_factor: 0.816
launch_us: 38.9
network_factor: 1.12
exposed_share: 0.946
activation_factor: 1.24
time_error: 0.219
memory_error: 0.277
