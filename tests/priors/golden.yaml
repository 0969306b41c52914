model=llama3-8b cluster=h100 cluster.devices=16 job.seq_len=8192 job.global_batch=64:
  zero=0: {step_s: 4.5834891527, peak_gib: 187.64436328}
  zero=1 recompute=full: {step_s: 5.7569212723, peak_gib: 92.728347656}
  zero=2 recompute=selective fused_loss=true: {step_s: 5.0468621154, peak_gib: 42.992597260}
  zero=3 shard_group=8 compile=true: {step_s: 4.4636885411, peak_gib: 66.964964371}
  zero=3 secondary_shard_group=8 recompute=mlp: {step_s: 5.3027874634, peak_gib: 39.080649474}
  tp=4 sequence_parallel=true zero=1: {step_s: 8.4585309876, peak_gib: 44.459044922}
  cp=4 zero=3 recompute=full recompute_share=0.5: {step_s: 8.1851087000, peak_gib: 19.526421463}
  pp=4 zero=1: {step_s: 5.5518849609, peak_gib: 73.282310287}
  pp=2 vpp=4 pp_schedule=interleaved zero=3: {step_s: 4.8095902558, peak_gib: 81.983596680}
  pp=4 pp_schedule=zero_bubble: {step_s: 5.0402512513, peak_gib: 106.95538318}
  zero=3 precision=fp8 compile=true bf16_last_layers=4: {step_s: 3.8394891884, peak_gib: 58.515835526}
  zero=3 offload=activations+parameters: {step_s: 14.069212347, peak_gib: 17.118925430}
  zero=1 optimizer=muon: {step_s: 4.5704761292, peak_gib: 133.35340869}
  zero=3 attention_kernel=math recompute=attention: {step_s: 9.2050074405, peak_gib: 77.669576172}

model=llama3-70b cluster=h100 cluster.devices=64 framework=megatron job.seq_len=8192 job.global_batch=128:
  tp=8 pp=4: {step_s: 18.909643098, peak_gib: 48.914538574}
  tp=4 pp=8 vpp=5 pp_schedule=interleaved tp_overlap=true precision=fp8: {step_s: 10.687054402, peak_gib: 76.027663574}
  tp=8 cp=2 pp=2 offload=optimizer recompute=full: {step_s: 33.254384514, peak_gib: 27.304423340}

model=llama3-70b cluster=h100 cluster.devices=64 framework=torchtitan job.seq_len=8192 job.global_batch=128:
  tp=8: {step_s: 60.457609835, peak_gib: 31.400897175}
  recompute=full compile=true precision=fp8: {step_s: 16.863805891, peak_gib: 47.821137772}
  tp=4 pp=4 vpp=2 pp_schedule=interleaved: {step_s: 31.031145385, peak_gib: 76.869576172}

model=deepseek-v3 cluster=b200 cluster.devices=256 framework=megatron job.seq_len=4096 job.global_batch=1024:
  pp=8 ep=32 precision=mxfp8: {step_s: 19.925441459, peak_gib: 156.04569458}
  tp=2 pp=16 ep=8 recompute=full: {step_s: 12.940077786, peak_gib: 73.213382568}

model=gpt-oss-20b cluster=h200 cluster.devices=8 job.seq_len=4096 job.global_batch=32 job.expert_imbalance=1.5:
  ep=8 zero=3: {step_s: 1.9634573869, peak_gib: 89.563214080}
  pp=4 ep=2 recompute=full: {step_s: 3.1089527874, peak_gib: 70.285772012}

model=mixtral-8x7b cluster=mi300x cluster.devices=16 framework=generic job.seq_len=4096 job.global_batch=64:
  ep=8 zero=1: {step_s: 3.8076287943, peak_gib: 106.71297485}
  tp=2 pp=2 ep=4 token_rounding=true: {step_s: 5.6514855141, peak_gib: 116.60043030}

model=gpt3-13b cluster=a100-80gb cluster.devices=32 framework=deepspeed job.seq_len=2048 job.global_batch=128:
  zero=3 offload=optimizer recompute=full: {step_s: 6.3071270950, peak_gib: 7.1265294380}
  tp=2 pp=4 zero=1: {step_s: 4.2824987225, peak_gib: 23.634704103}

model=llama3-8b cluster=h100 cluster.devices=32 framework=nanotron job.seq_len=4096 job.global_batch=256:
  tp=2 pp=4 zero=1: {step_s: 5.1182047316, peak_gib: 26.659580383}

model=qwen3-8b cluster=rtx4090 cluster.devices=1 framework=transformers job.adapter=qlora job.lengths=600,2048 job.global_batch=16:
  micro_batch=4 recompute=full: {step_s: 10.098905983, peak_gib: 25.362082072}
  fused_loss=true optimizer=adamw8bit: {step_s: 6.9421503596, peak_gib: 22.941805684}

model=llama3.2-1b cluster=l40s cluster.devices=2 job.adapter=dora job.seq_len=2048 job.global_batch=8:
  zero=0: {step_s: 0.83828412239, peak_gib: 10.455848846}
  zero=3 recompute=full: {step_s: 1.3949289646, peak_gib: 5.7237820206}

model=gpt2 cluster=cpu cluster.devices=2 cluster.memory=4GiB job.seq_len=256 job.global_batch=8:
  precision=fp32 zero=2: {step_s: 16.618355736, peak_gib: 1.8939585686}
  precision=fp32 tp=2: {step_s: 15.658573198, peak_gib: 1.5257263184}
