model=llama3-8b cluster=h100 cluster.devices=16 job.seq_len=8192 job.global_batch=64:
  zero=0: {step_s: 4.3457044551, peak_gib: 191.69773047}
  zero=1 recompute=full: {step_s: 5.5455436063, peak_gib: 94.462386719}
  zero=2 recompute=selective fused_loss=true: {step_s: 4.6833069357, peak_gib: 45.305561523}
  zero=3 shard_group=8 compile=true: {step_s: 4.1290024599, peak_gib: 68.178874512}
  zero=3 secondary_shard_group=8 recompute=mlp: {step_s: 4.9378365093, peak_gib: 38.934443844}
  tp=4 sequence_parallel=true zero=1: {step_s: 7.5317225102, peak_gib: 42.570192871}
  cp=4 zero=3 recompute=full recompute_share=0.5: {step_s: 7.2439620644, peak_gib: 18.802102051}
  pp=4 zero=1: {step_s: 5.1333853463, peak_gib: 74.567143555}
  pp=2 vpp=4 pp_schedule=interleaved zero=3: {step_s: 4.5124291988, peak_gib: 84.928989746}
  pp=4 pp_schedule=zero_bubble: {step_s: 4.6439678728, peak_gib: 110.69892639}
  zero=3 precision=fp8 compile=true bf16_last_layers=4: {step_s: 3.4200112135, peak_gib: 60.550539551}
  zero=3 offload=activations+parameters: {step_s: 13.779226455, peak_gib: 16.277204590}
  zero=1 optimizer=muon: {step_s: 4.4034956237, peak_gib: 136.97244824}
  zero=3 attention_kernel=math recompute=attention: {step_s: 9.6686789154, peak_gib: 78.213153809}

model=llama3-70b cluster=h100 cluster.devices=64 framework=megatron job.seq_len=8192 job.global_batch=128:
  tp=8 pp=4: {step_s: 18.178265950, peak_gib: 49.686564941}
  tp=4 pp=8 vpp=5 pp_schedule=interleaved tp_overlap=true precision=fp8: {step_s: 10.515219564, peak_gib: 79.274594421}
  tp=8 cp=2 pp=2 offload=optimizer recompute=full: {step_s: 29.020776270, peak_gib: 9.5014880371}

model=llama3-70b cluster=h100 cluster.devices=64 framework=torchtitan job.seq_len=8192 job.global_batch=128:
  tp=8: {step_s: 54.443263689, peak_gib: 30.264068521}
  recompute=full compile=true precision=fp8: {step_s: 18.143360038, peak_gib: 45.339132178}
  tp=4 pp=4 vpp=2 pp_schedule=interleaved: {step_s: 31.116861600, peak_gib: 76.672902698}

model=deepseek-v3 cluster=b200 cluster.devices=256 framework=megatron job.seq_len=4096 job.global_batch=1024:
  pp=8 ep=32 precision=mxfp8: {step_s: 12.857411786, peak_gib: 170.25416168}
  tp=2 pp=16 ep=8 recompute=full: {step_s: 10.404832455, peak_gib: 73.703061829}

model=gpt-oss-20b cluster=h200 cluster.devices=8 job.seq_len=4096 job.global_batch=32 job.expert_imbalance=1.5:
  ep=8 zero=3: {step_s: 1.6911967296, peak_gib: 88.271605348}
  pp=4 ep=2 recompute=full: {step_s: 2.6633045915, peak_gib: 65.442701321}

model=mixtral-8x7b cluster=mi300x cluster.devices=16 framework=generic job.seq_len=4096 job.global_batch=64:
  ep=8 zero=1: {step_s: 3.2820442047, peak_gib: 117.11466313}
  tp=2 pp=2 ep=4 token_rounding=true: {step_s: 5.0300631401, peak_gib: 120.47149194}

model=gpt3-13b cluster=a100-80gb cluster.devices=32 framework=deepspeed job.seq_len=2048 job.global_batch=128:
  zero=3 offload=optimizer recompute=full: {step_s: 5.6238015342, peak_gib: 5.8414323330}
  tp=2 pp=4 zero=1: {step_s: 3.9035252937, peak_gib: 20.555126667}

model=llama3-8b cluster=h100 cluster.devices=32 framework=nanotron job.seq_len=4096 job.global_batch=256:
  tp=2 pp=4 zero=1: {step_s: 4.6047808914, peak_gib: 28.159411331}

model=qwen3-8b cluster=rtx4090 cluster.devices=1 framework=transformers job.adapter=qlora job.lengths=600,2048 job.global_batch=16:
  micro_batch=4 recompute=full: {step_s: 9.6279621202, peak_gib: 27.165801161}
  fused_loss=true optimizer=adamw8bit: {step_s: 6.1207722869, peak_gib: 25.733978778}

model=llama3.2-1b cluster=l40s cluster.devices=2 job.adapter=dora job.seq_len=2048 job.global_batch=8:
  zero=0: {step_s: 0.75049345829, peak_gib: 10.613493652}
  zero=3 recompute=full: {step_s: 1.1830968100, peak_gib: 5.3739013672}

model=gpt2 cluster=cpu cluster.devices=2 cluster.memory=4GiB job.seq_len=256 job.global_batch=8:
  precision=fp32 zero=2: {step_s: 16.618355736, peak_gib: 1.8939585686}
  precision=fp32 tp=2: {step_s: 15.658573198, peak_gib: 1.5257263184}
