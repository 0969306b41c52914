# The whole job for a few steps, on all its devices.
kind: full
entry: autotune.trainers.full.train
steps: 8
warmup_steps: 2
timeout_s: null
hang_s: 30
emulate: false
