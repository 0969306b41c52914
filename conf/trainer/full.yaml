# The whole job for a few steps, on all its devices.
kind: full
entry: null
steps: 8
warmup_steps: 2
timeout_s: null
hang_s: 30
emulate: false
