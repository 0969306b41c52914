"""The problems and recipes that the golden master records."""

import itertools
import random
from collections.abc import Iterator

from autotune.frameworks.legality import legal_values
from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Choice, Recipe
from autotune.schema.request import Request

FRAMEWORKS = (
    "native",
    "megatron",
    "torchtitan",
    "deepspeed",
    "transformers",
    "nanotron",
    "generic",
)
# The lengths of these lists have no common factor, so cycling through them mixes all with all.
CLUSTERS = (
    "cluster=h100",
    "cluster=b200",
    "cluster=mi250x",
    "cluster=cpu cluster.devices_per_node=4 trainer.emulate=true",
    "cluster=rtx4090",
)
JOBS = (
    "",
    "job.adapter=lora",
    "job.lengths=600,1024",
    "job.grad_clip=null job.global_batch=16",
    "job.adapter=qlora job.lora_targets=query,out",
    "job.lengths=600,1024 job.packing=true",
    "job.expert_imbalance=1.5",
    "job.adapter=dora job.grad_clip=null job.global_batch=4",
    "cluster.devices=1 job.global_batch=1 job.grad_clip=null",
    "",
    "cluster.devices=64 job.global_batch=256",
)
# Architectures that no preset has.
MODEL_VARIANTS = (
    "model=llama3-8b model.sliding_window=256 model.full_attention_layers=4",
    "model=llama3-8b model.sliding_window=300 model.post_norms=true model.qkv_bias=true",
    "model=deepseek-v3 model.q_lora_rank=null model.layers=14 model.tied_embeddings=true",
    "model=qwen3-30b-a3b model.dense_layers=5 model.ffn_hidden=6144 model.gated_mlp=false",
    "model=gpt-oss-20b model.shared_expert_ffn_hidden=1000 model.full_attention_layers=0",
    "model=tiny model.pre_norms=false model.post_norms=true model.qk_norm=full_width",
)
SHARED_SETTINGS = (
    "cluster.devices=16 cluster.memory=80GiB cluster.host_memory=1TiB cluster.disk=4TiB "
    "job.seq_len=1024 job.global_batch=32"
)


def requests() -> Iterator[tuple[str, Request]]:
    """Yield each model in each framework, with the settings that describe it."""
    models = [*(f"model={name}" for name in find_presets()["model"]), *MODEL_VARIANTS]
    clusters, jobs = itertools.cycle(CLUSTERS), itertools.cycle(JOBS)
    for model, framework in itertools.product(models, FRAMEWORKS):
        words = f"{model} framework={framework} {next(clusters)} {SHARED_SETTINGS} {next(jobs)}"
        last_of_each_key = {word.partition("=")[0]: word for word in words.split()}
        try:
            request = load_request(list(last_of_each_key.values()))
        except BadInput:
            continue
        yield " ".join(last_of_each_key.values()), request


def drawn_recipes(problem: Problem, count: int, *, for_trials: bool = False) -> list[Recipe]:
    """Return up to `count` legal recipes, drawn field by field with a fixed seed."""
    generator = random.Random(0)
    drawn = (_drawn_recipe(problem, generator, for_trials) for _ in range(3 * count))
    return list(itertools.islice(filter(None, drawn), count))


def _drawn_recipe(problem: Problem, generator: random.Random, for_trials: bool) -> Recipe | None:
    values: dict[str, Choice] = {}
    for field in RECIPE_FIELDS:
        legal = legal_values(problem, field, values, for_trials=for_trials).values
        if not legal:
            return None
        # Favouring the first value leaves many recipes with only a few techniques on.
        values[field] = legal[0] if generator.random() < 0.4 else generator.choice(legal)
    return Recipe(**values)
