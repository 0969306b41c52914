"""The built-in trainer's limits apply to every trial that it runs, and to plans for it.

`TRAINER_RUNS` says which techniques it has, since the prior estimates more. `TRAINER_LIMITS` are
its own rules, written like those of `autotune.rules.fields`. None means that one does not apply.
"""

from collections.abc import Callable, Mapping
from typing import get_args

from autotune.frameworks.blocks import TRANSFORMER_BLOCKS, unbuilt_parts
from autotune.frameworks.limits import FieldLimit
from autotune.frameworks.native.attention import why_trainer_lacks
from autotune.rules.counts import divisors, micro_batches_of
from autotune.rules.legal import Legal, apply_rule, fields_read_by_rule
from autotune.rules.recipes import RULES
from autotune.schema.adapters import targets_beyond_default
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.errors import BadInput
from autotune.schema.formats import FORMATS, computing_format
from autotune.schema.job import STATED_DROPOUT
from autotune.schema.offload import PARAMETERS_ONLY, offloaded
from autotune.schema.problem import Problem
from autotune.schema.quantised import matrices, passed_over
from autotune.schema.recipe import (
    LOW_PRECISIONS,
    RECIPE_FIELDS,
    AttentionKernel,
    Choice,
    Precision,
    Recipe,
    Recompute,
    Scaling,
)
from autotune.schema.stages import stage_counts

TRAINER_RUNS: dict[str, tuple[Choice, ...] | None] = {
    **dict.fromkeys(RECIPE_FIELDS),
    "expert_tp": (None,),
    "expert_kernel": ("grouped",),
    "moe_dispatcher": ("alltoall",),
    "sharding_backend": (None, "fsdp2"),
    "offload_share": (1.0,),
    "sync_each_batch": (True,),
    "sharded_loading": (True,),
    "dp_overlap": (True,),
    "attention_kernel": ("flash", *NAMED_KERNELS, "math"),
    "recompute_modules": (None,),
    "loss_kernel": (None, "fp32", "chunked"),
    "fp8_param_gather": (False,),
    "optimizer_state_dtype": ("fp32",),
    "precision_aware_optimizer": (False,),
    "moe_overlap": (False,),
    "cuda_graphs": (False,),
}
"""The values of each field that the trainer implements. None means all that are legal.

A field that is only estimated must be listed with its simplest value. A test enforces this, by
requiring that `experiment=smoke` trains every other.
"""

_COMPILED_IN_PARTS = (
    "a layer with experts is compiled in parts, inside which per-operator recompute cannot choose"
)
_NO_COMPILED_BF16 = "torch does not compile BF16 for a GPU that lacks it"
_VARYING_SHAPES = "job.lengths gives each micro-batch a shape of its own"
_NOT_PER_OPERATOR = tuple(name for name in get_args(Recompute) if name != "selective")

TrainerRule = Callable[..., Legal | None]


class TrainerLimit(FieldLimit):
    """This limit is a function `_FIELD` that returns the values which the trainer allows."""

    def __init__(self, rule: TrainerRule) -> None:
        self._rule, self.export_only = rule, False
        self.field, self.reads = rule.__name__.removeprefix("_"), fields_read_by_rule(rule)

    def narrow(self, legal: Legal, problem: Problem, earlier: Mapping[str, Choice]) -> Legal:
        allowed = apply_rule(self._rule, problem, earlier)
        if allowed is None:
            return legal
        if allowed.broken_rule:  # the field's values are tested, and not listed
            return legal.where(allowed.allows, allowed.rule)
        return _narrowed_in_turn(legal, allowed)


def _narrowed_in_turn(legal: Legal, allowed: Legal) -> Legal:
    """Return what is left by each of the rules that made `allowed`, so that each can be quoted."""
    if allowed.wider:
        legal = _narrowed_in_turn(legal, allowed.wider)
    return legal.narrowed(allowed.values, allowed.rule)


TRAINER_LIMITS: dict[str, TrainerLimit] = {}


def _limit(rule: TrainerRule) -> TrainerRule:
    """Register the function `_FIELD` as the trainer's limit on that recipe field."""
    limit = TrainerLimit(rule)
    TRAINER_LIMITS[limit.field] = limit
    return rule


@_limit
def _tp(problem: Problem) -> Legal | None:
    if problem.job.adapter != "none":
        return Legal((1,), "the trainer does not split adapters")
    return None


@_limit
def _cp(problem: Problem, tp: int) -> Legal | None:
    if problem.job.padded:
        return Legal((1,), f"cp needs a length that it divides, and {_VARYING_SHAPES}")
    heads = problem.model.heads // tp
    if not heads:
        return None
    return Legal(
        divisors(heads),
        f"the trainer's cp shares out the heads, so it must divide model.heads / tp = {heads}",
    )


@_limit
def _pp(problem: Problem) -> Legal | None:
    if problem.job.lengths:
        return Legal((1,), f"the trainer's stages need fixed shapes, and {_VARYING_SHAPES}")
    if problem.job.adapter != "none":
        return Legal((1,), "the trainer's stages cannot be frozen")
    return None


@_limit
def _pp_schedule(problem: Problem, tp: int, cp: int, pp: int, micro_batch: int) -> Legal | None:
    micro_batches = micro_batches_of(problem, tp, cp, pp, micro_batch)
    if micro_batches % pp:
        rule = f"zero_bubble needs pp={pp} to divide the {micro_batches} micro-batches of a step"
        return Legal(("1f1b", "gpipe"), rule)
    return None


@_limit
def _stage_layers(problem: Problem) -> Legal:
    rule = "torch's stages need weights, so only the first chunk and the last may have no layer"

    def broken_rule(value: Choice) -> str | None:
        return None if all(stage_counts(str(value))[1:-1]) else rule

    return Legal((None,), rule, broken_rule=broken_rule)


@_limit
def _sequence_parallel(problem: Problem) -> Legal | None:
    if problem.job.padded:
        return Legal((False,), f"it needs a length that tp divides, and {_VARYING_SHAPES}")
    return None


@_limit
def _tp_overlap(problem: Problem, pp_schedule: str) -> Legal | None:
    cluster = problem.cluster
    if cluster.platform != "cuda" or cluster.topology == "pcie" or not cluster.link_gb_per_s:
        rule = (
            "torch's overlap needs NVLink, which the cluster states by link_gb_per_s and topology"
        )
        return Legal((False,), rule)
    if pp_schedule == "zero_bubble":
        return Legal((False,), "it needs compile, which zero_bubble rules out")
    return None


@_limit
def _offload(problem: Problem, tp: int, pp: int, ep: int) -> Legal:
    if tp * pp > 1:
        rule = "the trainer offloads beside data and context parallelism, but not beside tp or pp"
        return Legal(("none",), rule)
    if ep > 1:
        rule = "the trainer does not offload experts that ep spreads"
        return Legal(("none", "activations"), rule)
    return Legal(
        tuple(
            value for value in RULES["offload"](problem).values if PARAMETERS_ONLY not in str(value)
        ),
        "the trainer streams parameters only together with their optimizer",
    )


@_limit
def _shard_group(problem: Problem, offload: str) -> Legal | None:
    if "optimizer" in offloaded(offload):
        return Legal((None,), "offloaded state is sharded over all ranks")
    return None


@_limit
def _secondary_shard_group(problem: Problem, tp: int, pp: int, offload: str) -> Legal | None:
    if limit := _shard_group(problem, offload):
        return limit
    if tp > 1:
        return Legal((None,), "torch's FSDP keeps no second copy of weights that tp has split")
    if pp > 1:
        rule = "a pipeline keeps its gathered weights, and has no use for a second copy"
        return Legal((None,), rule)
    return None


@_limit
def _attention_kernel(problem: Problem, pp_schedule: str) -> Legal:
    legal = Legal(get_args(AttentionKernel))
    for kernel in NAMED_KERNELS:
        refusal = why_trainer_lacks(problem, kernel)
        if kernel == "flex" and pp_schedule == "zero_bubble":
            refusal = "flex is compiled, and zero_bubble cannot split a compiled backward"
        if refusal:
            legal = legal.without(kernel, refusal)
    return legal


@_limit
def _recompute(problem: Problem, pp_schedule: str, tp_overlap: bool, offload: str) -> Legal | None:
    if pp_schedule == "zero_bubble":
        return Legal(
            ("none",),
            "torch's zero_bubble would recompute a layer for each of its weights, "
            "and save no memory",
        )
    if problem.model.experts and tp_overlap:
        return Legal(_NOT_PER_OPERATOR, f"tp_overlap needs compile, and {_COMPILED_IN_PARTS}")
    if "activations" in offloaded(offload):
        rule = "what per-operator recompute keeps is out of offload's reach"
        return Legal(_NOT_PER_OPERATOR, rule)
    if problem.job.adapter != "none":
        rule = "per-operator recompute would keep the outputs of an adapter's matmuls too"
        return Legal(_NOT_PER_OPERATOR, rule)
    return None


@_limit
def _optimizer(problem: Problem, tp: int, offload: str, zero: int) -> Legal | None:
    elementwise = ("adamw", "adamw8bit")
    if "optimizer" in offloaded(offload):
        return Legal(("adamw",), "the host has a fast kernel for AdamW alone")
    if problem.job.adapter != "none":
        rule = "an adapter's matrices are too thin to project or to orthogonalise"
        return Legal(elementwise, rule)
    if tp > 1:
        return Legal(elementwise, "GaLore and Muon step whole matrices, and tp splits them")
    if zero >= 2:
        rule = "GaLore projects whole gradients, which only zero=0 and 1 keep"
        return Legal((*elementwise, "muon"), rule)
    return None


@_limit
def _optimizer_in_backward(
    problem: Problem, tp: int, pp: int, offload: str, zero: int, shard_group: int | None
) -> Legal | None:
    if pp > 1:
        return Legal((False,), "a pipeline reduces its gradients only once backward is over")
    ranks = problem.cluster.devices // tp
    shards_over_all_ranks = zero >= 2 and shard_group in (None, ranks)
    if ranks == 1 or "optimizer" in offloaded(offload) or shards_over_all_ranks:
        return None
    return Legal(
        (False,),
        "torch's replicas hold all gradients until backward ends; use zero=2 or 3 over all ranks",
    )


def _quantises_any_matrix(
    problem: Problem, tp: int, ep: int, precision: Precision, scaling: Scaling | None
) -> bool:
    return len(passed_over(problem, tp, ep, precision, scaling)) < len(matrices(problem.model))


def _cannot_compile_bf16(problem: Problem) -> bool:
    return problem.cluster.platform == "cuda" and problem.cluster.emulates("bf16")


def _precisions_of_the_layout(problem: Problem, tp: int, ep: int, tp_overlap: bool) -> Legal:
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
    low = [name for name in LOW_PRECISIONS if _quantises_any_matrix(problem, tp, ep, name, None)]
    return Legal(
        (*wide, *low),
        "every layer would stay in BF16, since a rank's sides are not multiples of its block",
    )


@_limit
def _precision(
    problem: Problem, tp: int, ep: int, tp_overlap: bool, optimizer_in_backward: bool
) -> Legal:
    legal = _precisions_of_the_layout(problem, tp, ep, tp_overlap)
    if not optimizer_in_backward:
        return legal
    return legal.narrowed(
        [name for name in legal.values if name != "fp16"],
        "an fp16 step that overflows is done again, and updates in backward cannot be taken back",
    )


@_limit
def _scaling(problem: Problem, tp: int, ep: int, precision: Precision) -> Legal | None:
    if precision != "fp8":
        return None
    not_blockwise = ("tensorwise", "rowwise")
    if problem.cluster.emulates("fp8", "blockwise") and not problem.emulate:
        return Legal(
            not_blockwise,
            "torch has blockwise kernels for Hopper alone (cluster.blockwise_fp8), "
            "and trainer.emulate is off",
        )
    if not _quantises_any_matrix(problem, tp, ep, "fp8", "blockwise"):
        return Legal(
            not_blockwise,
            "every layer would stay in BF16, "
            f"since a rank's sides are not multiples of {FORMATS['blockwise'].multiple}",
        )
    return None


@_limit
def _master_weights(problem: Problem, technique: str | None, precision: str) -> Legal | None:
    if precision == "fp16" and problem.technique_cost(technique).has_backward:
        return Legal((True,), "Adam's squared gradients would underflow in fp16")
    return None


@_limit
def _collective_dtype(problem: Problem, offload: str) -> Legal | None:
    if "optimizer" in offloaded(offload):
        return Legal((None,), "the trainer's offloaded optimizer has collectives of its own")
    return None


@_limit
def _compile(
    problem: Problem, pp_schedule: str, tp_overlap: bool, recompute: str, precision: Precision
) -> Legal | None:
    if computing_format(precision) == "bf16" and _cannot_compile_bf16(problem):
        return Legal((False,), _NO_COMPILED_BF16)
    if pp_schedule == "zero_bubble":
        return Legal((False,), "zero_bubble cannot split a compiled backward")
    if problem.job.lengths:
        return Legal((False,), f"the trainer compiles for one shape, and {_VARYING_SHAPES}")
    if problem.model.experts and recompute == "selective":
        return Legal((False,), _COMPILED_IN_PARTS)
    if tp_overlap:
        return Legal((True,), "the compiler is what overlaps tensor parallelism")
    return None


@_limit
def _token_rounding(problem: Problem, tp: int, cp: int, ep: int) -> Legal | None:
    if problem.job.padded:
        return Legal((False,), f"rounding needs enough tokens, and {_VARYING_SHAPES}")
    if cp * min(tp, ep) > 1:
        return Legal(
            (False,),
            "a rank rounds the tokens that it routes, so a split sequence would train differently",
        )
    return None


def beyond_the_trainer(recipe: Recipe) -> list[str]:
    """Return the recipe's fields whose values trials cannot run."""
    return [
        field
        for field, implemented in TRAINER_RUNS.items()
        if implemented is not None and getattr(recipe, field) not in implemented
    ]


def untrainable(problem: Problem) -> list[str]:
    """Return the problem's settings that the built-in trainer cannot run."""
    return left_to_transformers(problem) + _only_estimated(problem)


def _only_estimated(problem: Problem) -> list[str]:
    """Return the settings that it cannot run, but that are planned for it all the same."""
    model, job, platform = problem.model, problem.job, problem.cluster.platform
    unsupported = {
        "job.adapter=qlora on a model with experts": job.adapter == "qlora" and model.experts,
        f"cluster.platform={platform}": platform in ("hpu", "mps"),
        "latent attention with model.qk_norm": model.kv_lora_rank and model.qk_norm != "none",
        "latent attention with model.qkv_bias": model.kv_lora_rank and model.qkv_bias,
        f"an odd model.rope_head_dim={model.rope_head_dim}": model.rope_head_dim % 2,
        # The dropout of a config.json is left out with a note, and one that was typed is refused.
        f"model.dropout={model.dropout}": model.dropout and STATED_DROPOUT in job.stated,
        "job.group_by_length=true": job.group_by_length and job.padded,
        "job.kbit_upcast=true": job.kbit_upcast and job.adapter == "qlora",
        "job.fp32_frozen_weights=true": job.fp32_frozen_weights and job.adapter != "none",
        "job.tf32=true": job.tf32,
    }
    return [setting for setting, is_set in unsupported.items() if is_set]


def left_to_transformers(problem: Problem) -> list[str]:
    """Return the settings for which `framework=transformers` is the default."""
    model, job = problem.model, problem.job
    other_targets = targets_beyond_default(model.stack, job)
    unsupported = {
        f"job.task={job.task}": job.task != "lm",
        f"job.lora_targets={'+'.join(other_targets)}": other_targets,
        f"job.image_tokens={job.image_tokens}": job.image_tokens,
    }
    settings = [setting for setting, is_set in unsupported.items() if is_set]
    return settings + unbuilt_parts(model, TRANSFORMER_BLOCKS)


def check_trainable(problem: Problem) -> None:
    """Raise BadInput if the built-in trainer cannot run the problem, whatever the recipe."""
    settings = untrainable(problem)
    if not settings:
        return
    suggestion = "`autotune plan` predicts such a job."
    if left_to_transformers(problem):
        suggestion = f"With framework=transformers they train transformers' own model. {suggestion}"
    raise BadInput(
        f"Trials cannot run {' or '.join(settings)} in the built-in trainer. {suggestion}"
    )
