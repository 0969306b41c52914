"""These are the trainer's large grids of test cases.

After a change to one, run scripts/cover_grids.py to choose its covering set again.
"""

import itertools
from dataclasses import replace

from autotune.rules.proxies import untraceable
from autotune.schema.errors import BadInput
from autotune.schema.recipe import FP8_SCALINGS
from support.pairwise import FACTORS, Case, Grid
from support.parity import LOSSLESS, TECHNIQUES, legal_recipe, parity_problem
from support.problems import ALIGNED_MODELS, DEEP_MODELS, DEEPSEEK, GPT2, GPT_OSS, LLAMA, MODELS

TECHNIQUE_FIELDS = {name: fields for name, (_, fields) in TECHNIQUES.items()}


def data_parallel_ranks(ranks, fields):
    return ranks // (fields.get("tp", 1) * fields.get("cp", 1) * fields.get("pp", 1))


def with_few_micro_batches(problem, fields):
    """Return a recipe with few micro-batches, since a step's cost goes by their number.

    Two show accumulation, and four show a pipeline's steady state.
    """
    is_whole_batch = data_parallel_ranks(problem.cluster.devices, fields) == 1
    micro_batch = 4 if is_whole_batch and "pp" not in fields else 2
    return legal_recipe(problem, {"micro_batch": micro_batch, **fields})


# Losses and gradient norms against those of one process.

BESIDE_A_STRATEGY = ("zero0", "zero1", "zero2", "zero3", "bf16", "cp", "sp", "1f1b", "ep")


def parity_run(model, ranks, fields):
    """Return the problem and the recipe of a parity case."""
    if fields.get("optimizer_in_backward"):  # it needs one micro-batch and no clipping
        problem = parity_problem(model, ranks, grad_clip=None)
        micro_batch = problem.job.global_batch // max(1, data_parallel_ranks(ranks, fields))
        return problem, legal_recipe(problem, {"micro_batch": micro_batch, **fields})
    problem = parity_problem(model, ranks)
    if "precision" in fields:
        # At a micro-batch of 4, BF16's rounding alone moves one of OLMo's norms by 3.4%.
        return problem, legal_recipe(problem, fields)
    return problem, with_few_micro_batches(problem, fields)


def mixable_techniques():
    """Yield the pairs of techniques that set no field in common."""
    for one, other in itertools.combinations(TECHNIQUES, 2):
        if not TECHNIQUE_FIELDS[one].keys() & TECHNIQUE_FIELDS[other].keys():
            yield one, other


def technique_pair_case(pair):
    """Return the pair on a model with experts, or on a dense one if it is legal only there."""
    with_experts = Case("deepseek", 4, pair)
    return with_experts if PARITY.pairs_of(with_experts) else Case("olmo", 4, pair)


def _parity_cases():
    for model, (name, (ranks, _)) in itertools.product(DEEP_MODELS, TECHNIQUES.items()):
        yield Case(model, ranks, (name,))
    yield from map(technique_pair_case, mixable_techniques())
    for strategy in LOSSLESS:
        yield Case("qwen", 2, (strategy,))
        yield from (Case(model, 1, (strategy,)) for model in DEEP_MODELS)
        yield from (Case("deepseek", 2, (strategy, other)) for other in BESIDE_A_STRATEGY)
    for strategy in ("mlp", "everything"):
        yield Case("qwen", 2, (strategy, "compile"))


# BF16 is held to a wider tolerance, which could hide a fault of two other techniques.
PARITY = Grid(
    name="parity",
    models=DEEP_MODELS | {"qwen": MODELS["qwen"]},
    settings=TECHNIQUE_FIELDS | LOSSLESS | {"zero0": {"zero": 0}},
    build=parity_run,
    listed=_parity_cases,
    focus=("numerics",),
    quick=10,
)


# Data and tensor parallelism on dense models with tied embeddings. On Llama, every layout runs.

_DENSE_SETTINGS = {
    **{name: TECHNIQUE_FIELDS[name] for name in ("tp", "sp", "selective", "full")},
    **{f"zero{zero}": {"zero": zero} for zero in range(4)},
    **{f"mb{size}": {"micro_batch": size} for size in (1, 2, 4, 8)},
    "sp4": {"tp": 4, "sequence_parallel": True},
}


def dense_layouts():
    """Yield each layout's ranks and settings."""
    yield 1, ("mb2",)
    for zero in ("zero1", "zero3"):
        yield 1, ("mb4", zero)
    for zero, micro_batch in itertools.product(range(4), ("mb1", "mb4")):
        yield 2, (micro_batch, f"zero{zero}")
    for recompute in ("selective", "full"):
        yield 1, ("mb8", recompute)
        yield 2, ("mb2", "zero3", recompute)
    for tensor in ("tp", "sp"):
        for recompute in ((), ("selective",), ("full",)):
            yield 2, (tensor, "mb4", *recompute)
        for zero in range(4):
            yield 4, (tensor, "mb2", f"zero{zero}")
    yield 4, ("mb8", "sp4")
    yield 4, ("mb1", "zero3")


DENSE = Grid(
    name="dense",
    models={name: MODELS[name] for name in ("qwen", "gpt2")},
    settings=_DENSE_SETTINGS,
    build=parity_run,
    listed=lambda: (Case(model, *layout) for model in DENSE.models for layout in dense_layouts()),
    factors=FACTORS | {"batch": ("micro_batch",)},
)


# Each format in each layout.

FORMAT_CHOICES = {
    **{f"fp8-{name}": {"precision": "fp8", "scaling": name} for name in FP8_SCALINGS},
    "mxfp8": {"precision": "mxfp8"},
    "mxfp8-floor": {"precision": "mxfp8", "scaling": "floor"},
    "mxfp4": {"precision": "mxfp4"},
    "nvfp4": {"precision": "nvfp4"},
    "fp16": {"precision": "fp16"},
    "fp16-grads": {"precision": "fp16", "grad_dtype": "fp16"},
    "bf16-grads": {"precision": "bf16", "grad_dtype": "bf16"},
    "no-master": {"precision": "bf16", "master_weights": False},
    "adamw8bit": {"optimizer": "adamw8bit"},
}
FORMAT_LAYOUTS = {
    name: TECHNIQUE_FIELDS[name]
    for name in ("zero1", "zero3", "tp", "sp", "cp", "1f1b", "zero_bubble", "ep", "selective")
} | {"full": {"recompute": "full", "zero": 3}}


def emulating(model, ranks):
    """Return a parity problem that may emulate formats, at a lower learning rate.

    At the parity tests' rate these wider models are chaotic: within four steps, one changed bit
    doubles a norm.
    """
    return replace(parity_problem(model, ranks, learning_rate=1e-3), emulate=True)


def _format_run(model, ranks, fields):
    problem = emulating(model, ranks)
    return problem, with_few_micro_batches(problem, fields)


def _format_cases():
    for row, choice in enumerate(FORMAT_CHOICES):
        for column, layout in enumerate(FORMAT_LAYOUTS):
            model = "deepseek" if layout == "ep" or (row + column) % 2 else "gpt2"
            yield Case(model, 2, (choice, layout))


FORMATS = Grid(
    name="formats",
    models=ALIGNED_MODELS,
    settings=FORMAT_CHOICES | FORMAT_LAYOUTS,
    build=_format_run,
    listed=_format_cases,
    quick=4,
)


# A traced peak against the real one.

# The models are so deep that most layers are extrapolated, and so wide that a stray scalar is not
# a percent of the peak.
_WIDE = {"hidden": 64, "head_dim": 8}
TRACED_MODELS = {
    "llama": replace(LLAMA, layers=9, ffn_hidden=128, **_WIDE),
    "gpt2": replace(GPT2, layers=9, learned_positions=64, **_WIDE),
    "deepseek": replace(DEEPSEEK, layers=10, **_WIDE),
    "gpt-oss": replace(GPT_OSS, layers=6, full_attention_layers=3, **_WIDE),
}
_TRACED_SETTINGS = {
    **{name: fields for name, fields in TECHNIQUE_FIELDS.items() if name != "compile"},
    **LOSSLESS,
    "fp16": {"precision": "fp16"},
    "no_master_weights": {"precision": "bf16", "master_weights": False},
    "muon": {"optimizer": "muon"},
    "galore": {"optimizer": "galore"},
}
_TRACED_BY_MODEL = {
    "llama": tuple(_TRACED_SETTINGS),
    "gpt2": ("sp",),
    "deepseek": ("ep", "zero1", "interleaved"),
    "gpt-oss": ("selective", "everything"),
}


def deep_problem(model, ranks, **job):
    job = {"seq_len": 32, "global_batch": 16, **job}
    return replace(parity_problem(model, ranks, **job), emulate=True)


def _traced_run(model, ranks, fields):
    # A trace follows two micro-batches, so the run has a third, and in a pipeline a fourth.
    rows_per_rank = 8 if "pp" in fields else 6
    job = {"global_batch": rows_per_rank * max(1, data_parallel_ranks(ranks, fields))}
    if fields.get("optimizer_in_backward"):
        job = {"grad_clip": None, "global_batch": 4}
    problem = deep_problem(replace(model, layers=model.layers * fields.get("pp", 1)), ranks, **job)
    recipe = legal_recipe(problem, fields)
    if reason := untraceable(problem, recipe):
        raise BadInput(f"A trace cannot follow {reason}.")
    return problem, recipe


def _traced_cases():
    for model, names in _TRACED_BY_MODEL.items():
        for name in names:
            yield Case(model, TECHNIQUES[name][0] if name in TECHNIQUES else 2, (name,))


TRACES = Grid(
    name="traces",
    models=TRACED_MODELS,
    settings=_TRACED_SETTINGS,
    build=_traced_run,
    listed=_traced_cases,
    quick=1,
)

GRIDS = (PARITY, DENSE, FORMATS, TRACES)
