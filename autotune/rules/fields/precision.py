"""The rules of the formats that matmuls, weights and gradients have."""

import math
from typing import get_args

from autotune.rules.fields.table import RuleTable, is_gpu, switch
from autotune.rules.legal import Legal
from autotune.schema.attention_kernels import SIXTEEN_BIT_KERNELS
from autotune.schema.formats import computing_format
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import (
    FP8_PRECISIONS,
    FP8_SCALINGS,
    LOW_PRECISIONS,
    Precision,
    StateDtype,
)

SENSITIVE_LAYER_SHARE = 0.15  # the share at the end that `auto` tries in BF16
ADAMW_ON_THE_GPU = "optimizer=adamw with master weights, on a GPU and not offloaded"

RULES = RuleTable()


@RULES.add
def _precision(problem: Problem, attention_kernel: str) -> Legal:
    cluster = problem.cluster
    runnable = {"fp32", *cluster.formats}
    if cluster.platform == "cpu":
        runnable.add("bf16")  # every CPU takes BF16, in hardware or not
    of_any_pool = {name for pool in cluster.pools for name in pool.formats}
    rule = f"{cluster.lacking(*of_any_pool)} lacks that format"
    if problem.framework.built_in:
        rule += ", and trainer.emulate is off"
    values = tuple(name for name in get_args(Precision) if name in runnable or problem.emulate)
    legal = Legal(values, rule)
    if attention_kernel in SIXTEEN_BIT_KERNELS:
        rule = f"attention_kernel={attention_kernel} takes only 16-bit inputs"
        return legal.narrowed([name for name in values if name != "fp32"], rule)
    return legal


@RULES.add
def _scaling(problem: Problem, precision: str) -> Legal:
    if precision in ("mxfp8", "mxfp4"):
        rule = "an MX format rounds its scales up, or down by OCP's rule"
        return Legal((None, "floor"), rule, searched=(None,))
    if precision == "fp8":
        return Legal(FP8_SCALINGS, "fp8 scales by tensor, by row or by block")
    return Legal((None,), "only fp8 and the MX formats have a choice of scaling")


@RULES.add
def _bf16_last_layers(problem: Problem, precision: str) -> Legal:
    if precision not in LOW_PRECISIONS:
        return Legal((0,), "only a precision under 16 bits leaves layers in BF16")
    layers = problem.model.layers
    sensitive_layers = min(layers - 1, math.ceil(SENSITIVE_LAYER_SHARE * layers))
    return Legal(
        tuple(range(layers)),
        f"it must be below model.layers={layers}",
        searched=(0, sensitive_layers) if sensitive_layers else (0,),
    )


@RULES.add
def _fp8_param_gather(problem: Problem, zero: int, precision: str) -> Legal:
    return switch(
        zero > 0 and precision in FP8_PRECISIONS,
        "gathering weights in FP8 needs zero above 0, and precision=fp8 or mxfp8",
    )


@RULES.add
def _master_weights(problem: Problem, technique: str | None, precision: str) -> Legal:
    if technique and precision != "fp32" and not problem.technique_cost(technique).has_backward:
        return Legal((False,), f"technique={technique} has no gradients, and steps in place")
    values = (True,) if precision == "fp32" else (True, False)
    # PEFT keeps adapters in fp32, whatever the dtype of the model.
    default = True if problem.job.adapter != "none" else None
    return Legal(values, "fp32 weights are their own master", default=default)


@RULES.add
def _grad_dtype(
    problem: Problem, sharding_backend: str | None, precision: Precision, master_weights: bool
) -> Legal:
    dtype = computing_format(precision)
    return Legal(
        (dtype, "fp32") if master_weights and dtype != "fp32" else (dtype,),
        "gradients have the dtype of the weights that compute, or of the master weights",
        default=dtype if sharding_backend == "deepspeed" else None,  # its grad_accum_dtype
    )


def _steps_adamw_on_the_gpu(
    problem: Problem, offload: str, optimizer: str, master_weights: bool
) -> bool:
    is_on_the_gpu = is_gpu(problem) and "optimizer" not in offloaded(offload)
    return is_on_the_gpu and optimizer == "adamw" and master_weights


@RULES.add
def _optimizer_state_dtype(
    problem: Problem, offload: str, optimizer: str, master_weights: bool
) -> Legal:
    if not _steps_adamw_on_the_gpu(problem, offload, optimizer, master_weights):
        return Legal(("fp32",), f"narrower moments need {ADAMW_ON_THE_GPU}")
    # Moments in fp16 take as much room as in BF16, and need scales.
    return Legal(get_args(StateDtype), searched=("fp32", "bf16", "fp8"))


@RULES.add
def _precision_aware_optimizer(
    problem: Problem,
    offload: str,
    optimizer: str,
    precision: str,
    master_weights: bool,
) -> Legal:
    if not _steps_adamw_on_the_gpu(problem, offload, optimizer, master_weights):
        return Legal((False,), f"it needs {ADAMW_ON_THE_GPU}")
    saves_nothing = precision in ("fp32", *FP8_PRECISIONS)
    has_it = problem.framework.layer_library == "transformer_engine"
    return Legal((False, True), searched=None if has_it and not saves_nothing else (False,))
