"""Small problems. Odd vocabularies and position tables make every sharding uneven."""

from dataclasses import replace
from pathlib import Path

from autotune.schema.cluster import Cluster
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.run import Run
from autotune.schema.units import GIB

# The default text differs with Python's release, and so would the rounding errors that the tests
# bound. This is its start in Python 3.11.7: the language reference, copyright 2001-2023 Python
# Software Foundation, under the PSF License.
TEXT = Path(__file__).with_name("python_reference.txt").read_text(encoding="utf-8")

LLAMA = Model(layers=2, hidden=32, heads=8, kv_heads=4, head_dim=4, ffn_hidden=64, vocab=301)
QWEN = replace(LLAMA, head_dim=8, qk_norm="per_head", qkv_bias=True, tied_embeddings=True)
GPT2 = replace(
    LLAMA,
    kv_heads=8,
    gated_mlp=False,
    activation="gelu_tanh",
    norm="layernorm",
    qkv_bias=True,
    out_bias=True,
    mlp_bias=True,
    tied_embeddings=True,
    learned_positions=19,
)
MODELS = {"llama": LLAMA, "qwen": QWEN, "gpt2": GPT2}

# Deep enough for any pipeline on four ranks. Together they have every part that a layer can have.
DEEPSEEK = replace(
    LLAMA,
    layers=4,
    kv_heads=8,
    kv_lora_rank=12,
    q_lora_rank=20,
    rope_head_dim=2,
    experts=8,
    experts_per_token=2,
    expert_ffn_hidden=16,
    shared_expert_ffn_hidden=24,
    dense_layers=1,
    router="sigmoid",
    routing_scale=2.5,
    expert_groups=4,
    expert_groups_per_token=2,
)
GPT_OSS = replace(
    QWEN,
    layers=5,
    ffn_hidden=0,
    activation="clamped_swiglu",
    out_bias=True,
    mlp_bias=True,
    attention_sinks=True,
    sliding_window=5,
    full_attention_layers=2,
    experts=4,
    experts_per_token=2,
    expert_ffn_hidden=12,
)
OLMO = replace(LLAMA, layers=4, qk_norm="full_width", pre_norms=False, post_norms=True)
DEEP_MODELS = {
    "deepseek": DEEPSEEK,
    "gpt-oss": GPT_OSS,
    "olmo": OLMO,
    "deep-gpt2": replace(GPT2, layers=3),
}

# Half of each side is still a multiple of every format's block.
ALIGNED_MODELS = {
    "gpt2": replace(GPT2, hidden=128, head_dim=32, ffn_hidden=256),
    "deepseek": replace(
        DEEPSEEK,
        layers=3,
        hidden=128,
        head_dim=32,
        rope_head_dim=32,
        kv_lora_rank=128,
        q_lora_rank=128,
        ffn_hidden=256,
        expert_ffn_hidden=128,
        shared_expert_ffn_hidden=256,
    ),
}


def make_problem(
    model=LLAMA, *, devices=2, devices_per_node=None, memory_bytes=GIB, platform="cpu", **job
):
    cluster = Cluster(
        device=platform,
        platform=platform,
        devices=devices,
        devices_per_node=devices_per_node or devices,
        memory_bytes=memory_bytes,
        formats=("fp32", "bf16"),
    )
    return Problem(
        model=model, job=Job(**{"seq_len": 16, "global_batch": 8, **job}), cluster=cluster
    )


def make_run(problem=None, *, steps=4, **recipe):
    return Run(
        problem=problem or make_problem(),
        recipe=Recipe(**recipe),
        steps=steps,
        warmup_steps=2,
        text=TEXT,
    )
