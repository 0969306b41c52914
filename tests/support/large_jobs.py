"""These are jobs at the sizes at which experts run them."""

LONG_CONTEXT = (
    "model=llama3-405b cluster=h100 cluster.devices=1024 job.seq_len=128k job.global_batch=128"
)
DEEPSEEK_ON_A_RACK = (
    "model=deepseek-v3 cluster=gb200 cluster.devices=256 job.seq_len=4096 job.global_batch=4096 "
    "recipe.precision=mxfp8"
)
NVIDIA_H100_LAYOUT = (
    "model=deepseek-v3 cluster=h100 cluster.devices=1024 job.seq_len=4096 job.global_batch=8192 "
    "recipe.tp=2 recipe.cp=1 recipe.pp=8 recipe.vpp=4 recipe.ep=64 recipe.micro_batch=1 "
    "recipe.precision=fp8 recipe.grad_dtype=bf16 recipe.recompute_modules=mla_up_proj+mlp"
)
QWEN_MOE = (
    "model=qwen3-235b-a22b cluster=h100 cluster.devices=256 job.seq_len=4096 job.global_batch=2048"
)
GPT_OSS = "model=gpt-oss-120b cluster=b200 cluster.devices=64 job.seq_len=4096 job.global_batch=512"
