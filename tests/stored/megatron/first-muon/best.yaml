model:
  name: llama3-8b
  approximate: null
  layers: 4
  hidden: 4096
  heads: 32
  kv_heads: 8
  head_dim: 128
  ffn_hidden: 14336
  vocab: 128256
  gated_mlp: true
  activation: silu
  norm: rmsnorm
  norm_eps: 1.0e-05
  pre_norms: true
  post_norms: false
  qk_norm: none
  qkv_bias: false
  out_bias: false
  mlp_bias: false
  tied_embeddings: false
  learned_positions: null
  rope_theta: 500000.0
  attention_sinks: false
  sliding_window: null
  full_attention_layers: 0
  experts: 0
  experts_per_token: 0
  expert_ffn_hidden: 0
  shared_expert_ffn_hidden: 0
  dense_layers: 0
  router: softmax
  normalized_routing: true
  routing_scale: 1.0
  expert_groups: 1
  expert_groups_per_token: 1
  kv_lora_rank: null
  q_lora_rank: null
  rope_head_dim: 0
job:
  seq_len: 1024
  global_batch: 16
  grad_clip: 1.0
  learning_rate: 0.0003
  adam_eps: 1.0e-08
  seed: 0
  data: null
  adapter: none
  lora_rank: 16
  lora_targets: []
  lengths: null
  packing: false
  expert_imbalance: 1.0
  tokens: null
cluster:
  device: h100
  name: null
  platform: cuda
  devices: 8
  devices_per_node: 8
  memory: 81559MiB
  formats:
  - fp32
  - bf16
  - fp16
  - fp8
  blockwise_fp8: true
  fp32_tflops: 67.0
  bf16_tflops: 989.0
  fp8_tflops: 1979.0
  fp4_tflops: null
  compute_units: 132
  memory_gb_per_s: 3350.0
  link_gb_per_s: 450.0
  twin_gb_per_s: null
  topology: reducing_switch
  link_domain: null
  nic_gbps_per_node: 3200.0
  host_link_gb_per_s: 63.0
  host_memory: 2TiB
  host_memory_gb_per_s: null
  host_tiers: {}
  disk: null
  disk_gb_per_s: null
  disk_path: null
  power_w: 700.0
  price_per_device_hour: null
  gemm_efficiency: 0.799
  gemm_latency_us: 2.53
  attention_efficiency: 0.652
  launch_us: null
  link_efficiency: 0.734
  link_latency_us: 16.4
  sustained_share: 0.85
  flash2_share: 0.65
framework:
  name: megatron
  aliases:
  - megatron-lm
  - megatron-core
  - megatron-bridge
  - nemo
  choices:
    pp_schedule:
    - 1f1b
    - interleaved
    offload:
    - none
    - activations
    - optimizer
    - activations+optimizer
    secondary_shard_group:
    - null
    recompute:
    - none
    - attention
    - full
    optimizer:
    - adamw
    - muon
    optimizer_in_backward:
    - false
    precision:
    - fp32
    - bf16
    - fp16
    - fp8
    - mxfp8
    - nvfp4
    scaling:
    - tensorwise
    - blockwise
    master_weights:
    - true
    compile:
    - false
    token_rounding:
    - false
  needs:
    pp:
      zero:
      - 0
      - 1
  usual:
    sequence_parallel: true
    zero: 1
  stage_split: layers
  tied_pipelines: true
  tp_across_nodes: true
  replicates_kv: true
  vocab_multiple: 128
  casts_weights: false
  keeps_16_bit_gradients: false
  keeps_gathered_inputs: false
  fused_elementwise: true
  vendor_attention: true
  in_place_loss: true
  fused_optimizer: true
  late_zero1_sum: false
  kernel_factor: 1.02
  traffic_factor: 0.709
  launch_us: 41.7
  network_factor: 0.88
  exposed_share: 0.697
  activation_factor: 1.0
  time_error: 0.159
  memory_error: 0.277
recipe:
  tp: 1
  cp: 1
  pp: 1
  micro_batch: 2
  vpp: 1
  pp_schedule: 1f1b
  ep: 1
  sequence_parallel: false
  tp_overlap: false
  offload: none
  zero: 1
  shard_group:
  - null
  secondary_shard_group:
  - null
  attention_kernel: flash
  recompute: none
  recompute_share: 1.0
  fused_norm: true
  fused_loss: false
  optimizer: muon
  optimizer_in_backward: false
  precision: bf16
  scaling:
  - null
  bf16_last_layers: 0
  master_weights: true
  grad_dtype: fp32
  compile: false
  token_rounding: false
baseline: {}
plan:
  top: 10
search:
  sampler: belief
  objective:
  - throughput
  trials: 8
  time_s: null
  tolerance: 0.02
  headroom: 0.05
  finalists: 3
  repeats: 2
  prune: null
  history: []
  min_fit_probability: null
  concurrency: null
  seed: 0
  must_pass: false
trainer:
  kind: command
  screen: null
  entry: autotune.trainers.full.train
  slice_entry: autotune.trainers.proxies.slice.time_slice
  trace_entry: autotune.trainers.proxies.trace.trace
  steps: 8
  warmup_steps: 2
  timeout_s: null
  emulate: false
  command: python3 pretrain_gpt.py {flags}
  pattern: null
gate:
  steps: 200
  seeds: 3
  tokens: null
  run_time_s: null
  loss_spreads: 3.0
  loss_tolerance: 0.005
  max_angle_degrees: 30.0
  min_snr_db: 6.0
  entry: autotune.trainers.gate.learn
ray:
  address: null
  start_timeout_s: 300.0
out: null
