"""What the built-in trainer runs.

`TRAINER_RUNS` lists the techniques that it has; the prior prices more. `TRAINER_LIMITS` are rules of its own, written
as those of recipes.py are. Plans for `framework=native` keep to them too.
"""

from collections.abc import Callable

from autotune.rules.recipes import Legal, divisors, micro_batches_of
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import PLAIN, RECIPE_FIELDS, Choice, Recipe

_WITH_EVERY_LEGAL_VALUE = (
    *("tp", "cp", "pp", "micro_batch", "vpp", "pp_schedule", "ep", "sequence_parallel", "tp_overlap"),
    *("zero", "shard_group", "secondary_shard_group", "compile", "token_rounding"),
)
TRAINER_RUNS: dict[str, tuple[Choice, ...] | None] = {
    **{field: (getattr(PLAIN, field),) for field in RECIPE_FIELDS},
    **dict.fromkeys(_WITH_EVERY_LEGAL_VALUE),
    "recompute": ("none", "selective", "full"),
    "precision": ("fp32", "bf16"),
}

_IN_PARTS = "a layer with experts is compiled in parts, inside which per-operator recompute cannot choose"


def _cp(problem: Problem, tp: int) -> Legal:
    heads = problem.model.heads // tp
    return Legal(
        divisors(heads), f"the trainer's cp shares out the heads, so it must divide model.heads / tp = {heads}"
    )


def _pp_schedule(problem: Problem, tp: int, cp: int, pp: int, micro_batch: int) -> Legal | None:
    if (count := micro_batches_of(problem, tp, cp, pp, micro_batch)) % pp == 0:
        return None
    return Legal(("1f1b", "gpipe"), f"zero_bubble needs pp={pp} to divide the {count} micro-batches of a step")


def _tp_overlap(problem: Problem, pp_schedule: str) -> Legal | None:
    cluster = problem.cluster
    if cluster.platform != "cuda" or cluster.topology == "pcie" or not cluster.link_gb_per_s:
        return Legal((False,), "torch's overlap needs NVLink, which the cluster states by link_gb_per_s and topology")
    return Legal((False,), "it needs compile, which zero_bubble rules out") if pp_schedule == "zero_bubble" else None


def _secondary_shard_group(problem: Problem, tp: int, pp: int) -> Legal | None:
    if tp > 1:
        return Legal((None,), "torch's FSDP keeps no second copy of weights that tp has split")
    return Legal((None,), "a pipeline keeps its gathered weights, and has no use for a second copy") if pp > 1 else None


def _recompute(problem: Problem, pp_schedule: str, tp_overlap: bool) -> Legal | None:
    if pp_schedule == "zero_bubble":
        return Legal(
            ("none",), "torch's zero_bubble would recompute a layer for each of its weights, and save no memory"
        )
    if problem.model.experts and tp_overlap:
        return Legal(("none", "attention", "full"), f"tp_overlap needs compile, and {_IN_PARTS}")
    return None


def _compile(problem: Problem, pp_schedule: str, tp_overlap: bool, recompute: str) -> Legal | None:
    if pp_schedule == "zero_bubble":
        return Legal((False,), "zero_bubble cannot split a compiled backward")
    if problem.model.experts and recompute == "selective":
        return Legal((False,), _IN_PARTS)
    return Legal((True,), "the compiler is what overlaps tensor parallelism") if tp_overlap else None


def _token_rounding(problem: Problem, tp: int, cp: int, ep: int) -> Legal | None:
    rule = "a rank rounds the tokens that it routes, so a split sequence would train differently"
    return Legal((False,), rule) if cp * min(tp, ep) > 1 else None


TRAINER_LIMITS: dict[str, Callable[..., Legal | None]] = {
    "cp": _cp,
    "pp_schedule": _pp_schedule,
    "tp_overlap": _tp_overlap,
    "secondary_shard_group": _secondary_shard_group,
    "recompute": _recompute,
    "compile": _compile,
    "token_rounding": _token_rounding,
}


def beyond_the_trainer(recipe: Recipe) -> list[str]:
    """The recipe's fields whose values trials cannot run."""
    return [field for field, runs in TRAINER_RUNS.items() if runs is not None and getattr(recipe, field) not in runs]


def check_trainable(problem: Problem) -> None:
    model, job, latent = problem.model, problem.job, bool(problem.model.kv_lora_rank)
    lacking = {
        f"job.adapter={job.adapter}": job.adapter != "none",
        f"cluster.platform={problem.cluster.platform}": problem.cluster.platform in ("hpu", "mps"),
        "latent attention with model.qk_norm": latent and model.qk_norm != "none",
        "latent attention with model.qkv_bias": latent and model.qkv_bias,
        f"an odd model.rope_head_dim={model.rope_head_dim}": model.rope_head_dim % 2,
    }
    if settings := [setting for setting, needed in lacking.items() if needed]:
        raise BadInput(f"Trials cannot run {' or '.join(settings)}. `autotune plan` predicts such a job.")
