"""What the built-in trainer runs.

`TRAINER_RUNS` lists the techniques that it has; the prior prices more. `TRAINER_LIMITS` are rules of its own, written
as those of recipes.py are. Plans for `framework=native` keep to them too.
"""

from collections.abc import Callable
from typing import get_args

from autotune.rules.recipes import Legal, divisors, micro_batches_of
from autotune.schema.errors import BadInput
from autotune.schema.formats import FORMATS, computing_format
from autotune.schema.problem import Problem
from autotune.schema.quantised import matrices, passed_over
from autotune.schema.recipe import (
    LOW_PRECISIONS,
    RECIPE_FIELDS,
    SIMPLEST,
    Choice,
    Precision,
    Recipe,
    Recompute,
    Scaling,
    offloaded,
)

_WITH_EVERY_LEGAL_VALUE = (
    *(
        "tp",
        "cp",
        "pp",
        "micro_batch",
        "vpp",
        "pp_schedule",
        "ep",
        "sequence_parallel",
        "tp_overlap",
    ),
    *("zero", "shard_group", "secondary_shard_group", "compile", "token_rounding"),
    *("precision", "scaling", "bf16_last_layers", "master_weights", "grad_dtype"),
    *(
        "offload",
        "recompute",
        "recompute_share",
        "fused_norm",
        "fused_loss",
        "optimizer",
        "optimizer_in_backward",
    ),
)
TRAINER_RUNS: dict[str, tuple[Choice, ...] | None] = {
    **{field: (getattr(SIMPLEST, field),) for field in RECIPE_FIELDS},
    **dict.fromkeys(_WITH_EVERY_LEGAL_VALUE),
    "attention_kernel": ("flash", "math"),
}

_IN_PARTS = (
    "a layer with experts is compiled in parts, inside which per-operator recompute cannot choose"
)
_NO_COMPILED_BF16 = "torch does not compile BF16 for a GPU that lacks it"
_VARYING = "job.lengths gives each micro-batch a shape of its own"
_NOT_PER_OPERATOR = tuple(name for name in get_args(Recompute) if name != "selective")


def _tp(problem: Problem) -> Legal | None:
    return (
        Legal((1,), "the trainer does not split adapters")
        if problem.job.adapter != "none"
        else None
    )


def _cp(problem: Problem, tp: int) -> Legal:
    if problem.job.padded:
        return Legal((1,), f"cp needs a length that it divides, and {_VARYING}")
    heads = problem.model.heads // tp
    return Legal(
        divisors(heads),
        f"the trainer's cp shares out the heads, so it must divide model.heads / tp = {heads}",
    )


def _pp(problem: Problem) -> Legal | None:
    if problem.job.lengths:
        return Legal((1,), f"the trainer's stages need fixed shapes, and {_VARYING}")
    return (
        Legal((1,), "the trainer's stages cannot be frozen")
        if problem.job.adapter != "none"
        else None
    )


def _pp_schedule(problem: Problem, tp: int, cp: int, pp: int, micro_batch: int) -> Legal | None:
    if (count := micro_batches_of(problem, tp, cp, pp, micro_batch)) % pp == 0:
        return None
    return Legal(
        ("1f1b", "gpipe"),
        f"zero_bubble needs pp={pp} to divide the {count} micro-batches of a step",
    )


def _sequence_parallel(problem: Problem) -> Legal | None:
    return (
        Legal((False,), f"it needs a length that tp divides, and {_VARYING}")
        if problem.job.padded
        else None
    )


def _tp_overlap(problem: Problem, pp_schedule: str) -> Legal | None:
    cluster = problem.cluster
    if cluster.platform != "cuda" or cluster.topology == "pcie" or not cluster.link_gb_per_s:
        return Legal(
            (False,),
            "torch's overlap needs NVLink, which the cluster states by link_gb_per_s and topology",
        )
    return (
        Legal((False,), "it needs compile, which zero_bubble rules out")
        if pp_schedule == "zero_bubble"
        else None
    )


def _offload(problem: Problem, tp: int, pp: int, ep: int) -> Legal | None:
    if tp * pp > 1:
        return Legal(
            ("none",),
            "the trainer offloads beside data and context parallelism, but not beside tp or pp",
        )
    return (
        Legal(("none", "activations"), "the trainer does not offload experts that ep spreads")
        if ep > 1
        else None
    )


def _shard_group(problem: Problem, offload: str) -> Legal | None:
    return (
        Legal((None,), "offloaded state is sharded over all ranks")
        if "optimizer" in offloaded(offload)
        else None
    )


def _secondary_shard_group(problem: Problem, tp: int, pp: int, offload: str) -> Legal | None:
    if limit := _shard_group(problem, offload):
        return limit
    if tp > 1:
        return Legal((None,), "torch's FSDP keeps no second copy of weights that tp has split")
    return (
        Legal((None,), "a pipeline keeps its gathered weights, and has no use for a second copy")
        if pp > 1
        else None
    )


def _recompute(problem: Problem, pp_schedule: str, tp_overlap: bool, offload: str) -> Legal | None:
    if pp_schedule == "zero_bubble":
        return Legal(
            ("none",),
            "torch's zero_bubble would recompute a layer for each of its weights, and save no memory",
        )
    if problem.model.experts and tp_overlap:
        return Legal(_NOT_PER_OPERATOR, f"tp_overlap needs compile, and {_IN_PARTS}")
    if "activations" in offloaded(offload):
        return Legal(
            _NOT_PER_OPERATOR, "what per-operator recompute keeps is out of offload's reach"
        )
    if problem.job.adapter != "none":
        return Legal(
            _NOT_PER_OPERATOR,
            "per-operator recompute would keep the outputs of an adapter's matmuls too",
        )
    return None


def _optimizer(problem: Problem, tp: int, offload: str, zero: int) -> Legal | None:
    if "optimizer" in offloaded(offload):
        return Legal(("adamw",), "the host has a fast kernel for AdamW alone")
    if problem.job.adapter != "none":
        return Legal(
            ("adamw", "adamw8bit"),
            "an adapter's matrices are too thin to project or to orthogonalise",
        )
    if tp > 1:
        return Legal(
            ("adamw", "adamw8bit"), "GaLore and Muon step whole matrices, and tp splits them"
        )
    if zero >= 2:
        return Legal(
            ("adamw", "adamw8bit", "muon"),
            "GaLore projects whole gradients, which only zero=0 and 1 keep",
        )
    return None


def _optimizer_in_backward(
    problem: Problem, tp: int, pp: int, offload: str, zero: int, shard_group: int | None
) -> Legal | None:
    if pp > 1:
        return Legal((False,), "a pipeline reduces its gradients only once backward is over")
    peers = problem.cluster.devices // tp
    if (
        peers == 1
        or "optimizer" in offloaded(offload)
        or (zero >= 2 and shard_group in (None, peers))
    ):
        return None
    return Legal(
        (False,),
        "torch's replicas hold all gradients until backward ends; use zero=2 or 3 over all ranks",
    )


def _quantises(
    problem: Problem, tp: int, ep: int, precision: Precision, scaling: Scaling | None
) -> bool:
    return len(passed_over(problem, tp, ep, precision, scaling)) < len(matrices(problem.model))


def _cannot_compile_bf16(problem: Problem) -> bool:
    return problem.cluster.platform == "cuda" and problem.cluster.emulates("bf16")


def _formats(problem: Problem, tp: int, ep: int, tp_overlap: bool) -> Legal:
    wide = tuple(name for name in get_args(Precision) if name not in LOW_PRECISIONS)
    if problem.job.adapter != "none":
        return Legal(wide, "the trainer's adapted layers compute in 16 bits or more")
    if tp_overlap and _cannot_compile_bf16(problem):
        return Legal(("fp32", "fp16"), f"tp_overlap needs compile, and {_NO_COMPILED_BF16}")
    if tp_overlap:
        return Legal(
            wide,
            "tp_overlap needs a matmul right beside its collective, and a cast would stand between",
        )
    low = (name for name in LOW_PRECISIONS if _quantises(problem, tp, ep, name, None))
    return Legal(
        (*wide, *low),
        "every layer would stay in BF16, since a rank's sides are not multiples of its block",
    )


def _precision(
    problem: Problem, tp: int, ep: int, tp_overlap: bool, optimizer_in_backward: bool
) -> Legal:
    limit = _formats(problem, tp, ep, tp_overlap)
    if not optimizer_in_backward:
        return limit
    rule = "an fp16 step that overflows is done again, and updates in backward cannot be taken back"
    return Legal(tuple(name for name in limit.values if name != "fp16"), rule, narrows=limit)


def _scaling(problem: Problem, tp: int, ep: int, precision: Precision) -> Legal | None:
    if precision != "fp8":
        return None
    if problem.cluster.emulates("fp8", "blockwise") and not problem.emulate:
        rule = "torch has blockwise kernels for Hopper alone (cluster.blockwise_fp8), and trainer.emulate is off"
    elif not _quantises(problem, tp, ep, "fp8", "blockwise"):
        rule = f"every layer would stay in BF16, since a rank's sides are not multiples of {FORMATS['blockwise'].multiple}"
    else:
        return None
    return Legal(("tensorwise", "rowwise"), rule)


def _master_weights(problem: Problem, precision: str) -> Legal | None:
    return (
        Legal((True,), "Adam's squared gradients would underflow in fp16")
        if precision == "fp16"
        else None
    )


def _compile(
    problem: Problem, pp_schedule: str, tp_overlap: bool, recompute: str, precision: Precision
) -> Legal | None:
    if computing_format(precision) == "bf16" and _cannot_compile_bf16(problem):
        return Legal((False,), _NO_COMPILED_BF16)
    if pp_schedule == "zero_bubble":
        return Legal((False,), "zero_bubble cannot split a compiled backward")
    if problem.job.lengths:
        return Legal((False,), f"the trainer compiles for one shape, and {_VARYING}")
    if problem.model.experts and recompute == "selective":
        return Legal((False,), _IN_PARTS)
    return (
        Legal((True,), "the compiler is what overlaps tensor parallelism") if tp_overlap else None
    )


def _token_rounding(problem: Problem, tp: int, cp: int, ep: int) -> Legal | None:
    if problem.job.padded:
        return Legal((False,), f"rounding needs enough tokens, and {_VARYING}")
    rule = "a rank rounds the tokens that it routes, so a split sequence would train differently"
    return Legal((False,), rule) if cp * min(tp, ep) > 1 else None


TRAINER_LIMITS: dict[str, Callable[..., Legal | None]] = {
    "tp": _tp,
    "cp": _cp,
    "pp": _pp,
    "pp_schedule": _pp_schedule,
    "sequence_parallel": _sequence_parallel,
    "tp_overlap": _tp_overlap,
    "offload": _offload,
    "shard_group": _shard_group,
    "secondary_shard_group": _secondary_shard_group,
    "recompute": _recompute,
    "optimizer": _optimizer,
    "optimizer_in_backward": _optimizer_in_backward,
    "precision": _precision,
    "scaling": _scaling,
    "master_weights": _master_weights,
    "compile": _compile,
    "token_rounding": _token_rounding,
}


def beyond_the_trainer(recipe: Recipe) -> list[str]:
    """The recipe's fields whose values trials cannot run."""
    return [
        field
        for field, runs in TRAINER_RUNS.items()
        if runs is not None and getattr(recipe, field) not in runs
    ]


def untrainable(problem: Problem) -> list[str]:
    """The problem's settings that trials cannot run."""
    model, job, latent = problem.model, problem.job, bool(problem.model.kv_lora_rank)
    lacking = {
        "job.adapter=qlora on a model with experts": job.adapter == "qlora" and model.experts,
        f"cluster.platform={problem.cluster.platform}": problem.cluster.platform in ("hpu", "mps"),
        "latent attention with model.qk_norm": latent and model.qk_norm != "none",
        "latent attention with model.qkv_bias": latent and model.qkv_bias,
        f"an odd model.rope_head_dim={model.rope_head_dim}": model.rope_head_dim % 2,
    }
    return [setting for setting, needed in lacking.items() if needed]


def check_trainable(problem: Problem) -> None:
    if settings := untrainable(problem):
        raise BadInput(
            f"Trials cannot run {' or '.join(settings)}. `autotune plan` predicts such a job."
        )
