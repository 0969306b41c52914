# @package _global_
# Every technique, format and architecture once, on four CPU ranks. It fails if one of them does.
defaults:
  - override /model: tiny
  - override /cluster: cpu

# A trial's time goes by its layers and micro-batches, so a case has only as many as it needs.
model:
  layers: 2
  hidden: 128
  ffn_hidden: 256
  vocab: 1024

job:
  seq_len: 128
  global_batch: 8
  expert_imbalance: 1.5

cluster:
  devices: 4
  memory: 256MiB
  disk: 256MiB

# Cases run in fp32 even on a CPU that has BF16, which has cases of its own.
recipe:
  precision: fp32

trainer:
  steps: 3
  emulate: true

# This is enough to show that the quality gate runs, and too short to judge by.
gate:
  steps: 6
  tokens: 128
  seeds: 2
  loss_tolerance: 0.05
  max_angle_degrees: 60
  min_snr_db: 0

search:
  must_pass: true
  sampler: grid
  trials: 1000
  repeats: 0

# Each run gets a folder of its own, since a test that resumed would run nothing.
out: sweeps/smoke-${now:%Y%m%d-%H%M%S}

cases:
  plain: ""
  zero1: recipe.zero=1
  zero2: recipe.zero=2
  zero3: recipe.zero=3
  hybrid-sharding: recipe.zero=3 recipe.shard_group=2 recipe.sharding_backend=fsdp2
  second-copy: recipe.zero=3 recipe.secondary_shard_group=2 recipe.loss_kernel=fp32
  quantised-collectives: recipe.zero=3 recipe.collective_dtype=int8
  tensor: recipe.tp=2 recipe.micro_batch=2
  sequence: recipe.tp=2 recipe.sequence_parallel=true recipe.micro_batch=2
  tensor-overlap: recipe.tp=2 recipe.sequence_parallel=true recipe.tp_overlap=true
    recipe.compile=true
  context: recipe.cp=2 recipe.micro_batch=2
  gpipe: recipe.pp=2 recipe.pp_schedule=gpipe
  1f1b: recipe.pp=2
  interleaved: model.layers=4 recipe.pp=2 recipe.vpp=2
  zero-bubble: recipe.pp=2 recipe.pp_schedule=zero_bubble
  uneven-stages: model.layers=3 recipe.pp=2 recipe.stage_layers=2/1 recipe.recompute=full
    recipe.stage_recompute=1/0
  selective-recompute: recipe.recompute=selective
  full-recompute: recipe.recompute=full
  half-recompute: recipe.recompute=full recipe.recompute_share=0.5
  mlp-recompute: recipe.recompute=mlp
  attention-recompute: recipe.recompute=attention recipe.attention_kernel=math
  # These need a GPU, and some a package. Where that is missing, the case is left out with a note.
  flash2-attention: recipe.attention_kernel=flash2 recipe.precision=bf16
  flash3-attention: recipe.attention_kernel=flash3 recipe.precision=bf16
  flash4-attention: recipe.attention_kernel=flash4 recipe.precision=bf16
  cudnn-attention: recipe.attention_kernel=cudnn recipe.precision=bf16
  flex-attention: recipe.attention_kernel=flex recipe.precision=bf16
  chunked-loss: recipe.loss_kernel=chunked
  unfused-norms: recipe.fused_norm=false
  step-in-backward: job.grad_clip=null recipe.optimizer_in_backward=true recipe.micro_batch=2
    recipe.zero=3
  offload-activations: model.layers=3 recipe.offload=activations
  offload-optimizer: recipe.offload=optimizer recipe.zero=2
  offload-parameters: model.layers=3 recipe.offload=parameters
  offload-to-disk: job.grad_clip=null recipe.offload=disk recipe.optimizer_in_backward=true
    recipe.micro_batch=2 model.layers=3
  galore: recipe.optimizer=galore recipe.zero=1
  8-bit-galore: recipe.optimizer=galore8bit
  muon: recipe.optimizer=muon recipe.zero=3
  balanced-muon: recipe.optimizer=muon recipe.balanced_muon=true recipe.zero=3
  lora: job.adapter=lora job.lora_targets=query,value
  qlora: job.adapter=qlora recipe.zero=3
  dora: job.adapter=dora
  varied-lengths: job.lengths=40,128 recipe.micro_batch=2
  packing: job.lengths=40,128 job.packing=true
  bf16: recipe.precision=bf16
  fp16: recipe.precision=fp16 recipe.grad_dtype=fp16
  bf16-gradients: recipe.precision=bf16 recipe.grad_dtype=bf16 recipe.zero=2
  no-master-weights: recipe.precision=bf16 recipe.master_weights=false
  8-bit-optimizer: recipe.optimizer=adamw8bit recipe.zero=3
  fp8-tensorwise: recipe.precision=fp8 recipe.scaling=tensorwise recipe.tp=2 recipe.micro_batch=2
  fp8-rowwise: recipe.precision=fp8 recipe.scaling=rowwise recipe.pp=2
  fp8-blockwise: recipe.precision=fp8 recipe.scaling=blockwise
  mxfp8: recipe.precision=mxfp8 recipe.zero=3
  mxfp8-floor: recipe.precision=mxfp8 recipe.scaling=floor
  mxfp4: recipe.precision=mxfp4 recipe.recompute=selective
  nvfp4: recipe.precision=nvfp4 recipe.bf16_last_layers=1
  compile: recipe.compile=true
  tied-embeddings: model.tied_embeddings=true recipe.pp=2
  mixtral: model=mixtral-8x7b model.reduced=true model.layers=2 recipe.tp=2 recipe.micro_batch=2
  qwen3-moe: model=qwen3-30b-a3b model.reduced=true model.layers=2 recipe.ep=4
  olmoe: model=olmoe-1b-7b model.reduced=true model.layers=2 recipe.ep=2 recipe.zero=3
  deepseek-v3: model=deepseek-v3 model.reduced=true model.layers=2 recipe.tp=2 recipe.cp=2
    recipe.ep=4 recipe.micro_batch=4
  gpt-oss: model=gpt-oss-20b model.reduced=true recipe.pp=2 recipe.ep=2 recipe.micro_batch=2
  instella: model=instella-3b model.reduced=true model.layers=2 recipe.tp=2 recipe.micro_batch=2
  rounded-experts: model=mixtral-8x7b model.reduced=true model.experts=4 model.layers=2
    recipe.pp=2 recipe.micro_batch=4 recipe.token_rounding=true
