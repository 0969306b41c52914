# From the repository's root: autotune sweep examples/pytorch_loop/sweep.yaml
model:  # that of train.py
  name: pytorch-loop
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

trainer:
  command: >-
    {python} -m torch.distributed.run --nproc-per-node {devices}
    --master-addr 127.0.0.1 --master-port {port}
    examples/pytorch_loop/train.py --micro-batch {micro_batch}
    --accumulation-steps {accumulation_steps} {extra.fused_adamw:--fused-adamw}

recipe:
  precision: fp32
  micro_batch: auto
  extra:
    fused_adamw: [false, true]

baseline:
  micro_batch: 1

search:
  trials: 4
  finalists: 1
