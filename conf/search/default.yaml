# Start from the prior, learn its errors, and stop when no trial is worth its cost.
sampler: belief
objective: throughput
trials: 8
time_s: null
gpu_hours: null
tolerance: 0.02
headroom: 0.05
finalists: 3
repeats: 2
prune: null
history: null
min_fit_probability: null
concurrency: null
seed: 0
must_pass: false
