# From the repository's root, with DeepSpeed installed:
#   autotune sweep examples/deepspeed/sweep.yaml
model:  # that of train.py
  name: deepspeed-gpt
  layers: 4
  hidden: 128
  heads: 4
  ffn_hidden: 512
  vocab: 1024
  learned_positions: 64
  norm: layernorm
  activation: gelu
  gated_mlp: false
  qkv_bias: true
  out_bias: true
  mlp_bias: true

job:
  seq_len: 64
  global_batch: 16

cluster:
  device: cpu
  devices: 2
  memory: 1GiB

framework: deepspeed

trainer:
  command: >-
    {python} -m torch.distributed.run --nproc-per-node {devices}
    --master-addr 127.0.0.1 --master-port {port}
    examples/deepspeed/train.py --deepspeed_config {config}

recipe:
  precision: fp32
  zero: [0, 1, 2, 3]
  micro_batch: auto
  offload: none

baseline:
  zero: 3
  micro_batch: 1

search:
  trials: 4
  finalists: 1
