"""Small problems. Odd vocabularies and position tables make every sharding uneven."""

from dataclasses import replace

from autotune.schema.cluster import Cluster
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.run import Run
from autotune.schema.text import read_training_text
from autotune.schema.units import GIB

TEXT = read_training_text(None)[:20_000]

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


def make_problem(model=LLAMA, *, devices=2, devices_per_node=None, memory_bytes=GIB, platform="cpu", **job):
    cluster = Cluster(
        device=platform,
        platform=platform,
        devices=devices,
        devices_per_node=devices_per_node or devices,
        memory_bytes=memory_bytes,
        formats=("fp32", "bf16"),
    )
    return Problem(model=model, job=Job(**{"seq_len": 16, "global_batch": 8, **job}), cluster=cluster)


def make_run(problem=None, *, steps=4, **recipe):
    return Run(problem=problem or make_problem(), recipe=Recipe(**recipe), steps=steps, warmup_steps=2, text=TEXT)
