# Every key is described in docs/reference.md.
defaults:
  - _self_
  - model: tiny
  - cluster: local
  - framework: native
  - precision: auto
  - parallelism: default
  - memory: default
  - search: default
  - trainer: auto
  - launcher: local
  - experiment: null

job:
  seq_len: auto
  global_batch: auto
  task: auto
  grad_clip: 1.0
  learning_rate: 3.0e-4
  adam_eps: 1.0e-8
  seed: 0
  data: null
  dataset: null
  dataset_columns: null
  tokenizer: null
  adapter: none
  lora_rank: 16
  lora_targets: null
  lengths: null
  packing: false
  expert_imbalance: 1.0
  tokens: null
  stated: []

# The values to search for each recipe field. The precision, parallelism and memory groups fill this
# in. A field that is not named has the framework's default.
recipe: {}

# Your own recipe, to compare the winner with.
baseline: {}

# The exact recipes for a sweep to try, in place of the axes.
cases: {}

plan:
  top: 10

# The quality gate. A choice that changes what is learned must pass it before it gets a trial.
gate:
  steps: 200
  seeds: 3
  tokens: null
  run_time_s: null
  loss_spreads: 3
  loss_tolerance: 0.005
  max_angle_degrees: 30
  min_snr_db: 6
  train_rejected: false
  entry: autotune.trainers.gate.learn

ray:
  address: null
  start_timeout_s: 300

out: null
