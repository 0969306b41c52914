# Any other framework: a textbook one, with the overheads that suit all the others at once.
name: generic
usual:
  grad_dtype: bf16
replicates_kv: true
vocab_multiple: 64
in_place_loss: true

# Written by scripts/fit_priors.py.
kernel_factor: 1.1
traffic_factor: 0.852
launch_us: 35.3
network_factor: 1.06
exposed_share: 0.961
activation_factor: 1.24
time_error: 0.209
memory_error: 0.277
