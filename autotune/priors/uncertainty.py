"""How far to trust a prediction: the chance of fitting, and an interval for the speed."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from autotune.priors.columns import Column
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST, Recipe, as_typed

INTERVAL = 0.8
BORDERLINE = (0.1, 0.9)  # of the chance of fitting

# Standard deviations of log(measured / predicted).
CPU_MEMORY_ERROR = 0.04
CPU_TIME_ERROR = 0.5  # every CPU is taken for the same one
STATE_ERROR_SHARE = (
    0.3  # of the error in activations: frameworks differ by a few bytes in 16 a parameter
)
HOST_MEMORY_ERROR = 0.08
UNSEEN_HARDWARE_ERROR = 0.25  # assumed, as is the next: there are no runs to measure them on
UNSEEN_TECHNIQUE_ERROR = 0.12
EXPERTS_ERROR = 0.2  # more, with experts: dispatchers and their kernels differ widely
LOGISTIC_SLOPE = (
    1.702  # the logistic curve that is nearest to the normal's. Its heavier tails suit these errors
)

# What the published runs behind the fit cover.
SEEN_DEVICES = (
    "a100-40gb",
    "a100-80gb",
    "h100",
    "h200",
    "b200",
    "b300",
    "gb200",
    "gb300",
    "mi300x",
)
SEEN_WITH_EXPERTS = ("a100-80gb", "h100", "h200", "b200", "b300", "gb200", "gb300")
MOST_DEVICES_SEEN = 2304
SEEN_VALUES = {
    "pp_schedule": ("1f1b", "interleaved"),
    "offload": ("none", "activations"),
    "attention_kernel": ("flash", "math"),
    "optimizer": ("adamw", "adamw8bit", "muon"),
    "precision": ("bf16", "fp16", "fp8", "mxfp8", "nvfp4"),
    "scaling": (None, "tensorwise", "rowwise"),
    "secondary_shard_group": (SIMPLEST.secondary_shard_group,),
    "token_rounding": (False,),
}


def memory_error(problem: Problem, state_share: Column) -> Column:
    """`state_share` of the peak is weights, gradients and optimizer state."""
    if problem.cluster.platform == "cpu":
        return CPU_MEMORY_ERROR
    return problem.framework.memory_error * (1 - (1 - STATE_ERROR_SHARE) * state_share)


def chance_above_zero(expected: Column, error: Column) -> Column:
    return 0.5 + 0.5 * np.tanh(LOGISTIC_SLOPE / 2 * expected / error)


def chance_of_fitting(need_bytes: Column, capacity_bytes: Column, error: Column) -> Column:
    return chance_above_zero(np.log(capacity_bytes / np.maximum(1, need_bytes)), error)


def capacity_to_fit(need_bytes: float, chance: float, error: float) -> float:
    """The inverse of `chance_of_fitting`."""
    return float(need_bytes * (chance / (1 - chance)) ** (error / LOGISTIC_SLOPE))


def fit_verdict(chance: float) -> str:
    return (
        "does not fit"
        if chance < BORDERLINE[0]
        else "borderline"
        if chance < BORDERLINE[1]
        else "fits"
    )


@dataclass(frozen=True)
class Uncertainty:
    error: float  # of the time
    unlike: tuple[str, ...]  # what sets this apart from every run behind the fit

    def interval(self, figure: float) -> tuple[float, float]:
        factor = math.exp(NormalDist().inv_cdf(0.5 + INTERVAL / 2) * self.error)
        return figure / factor, figure * factor


def uncertainty_of(problem: Problem, recipe: Recipe) -> Uncertainty:
    cluster = problem.cluster
    if cluster.platform == "cpu":
        return Uncertainty(CPU_TIME_ERROR, ("a CPU",))
    hardware = []
    if cluster.device not in SEEN_DEVICES:
        hardware.append(cluster.device)
    elif problem.model.experts and cluster.device not in SEEN_WITH_EXPERTS:
        hardware.append(f"experts on {cluster.device}")
    techniques = [
        f"{field}={as_typed(value)}"
        for field, seen in SEEN_VALUES.items()
        if (value := getattr(recipe, field)) not in seen
    ]
    if problem.job.adapter == "dora":
        techniques.append("adapter=dora")
    if problem.job.lengths:
        techniques.append("sequences that differ in length")
    if cluster.devices > MOST_DEVICES_SEEN:
        techniques.append(f"more than {MOST_DEVICES_SEEN:,} devices")
    errors = [UNSEEN_HARDWARE_ERROR] * len(hardware) + [UNSEEN_TECHNIQUE_ERROR] * len(techniques)
    return Uncertainty(
        math.hypot(
            problem.framework.time_error, EXPERTS_ERROR * bool(problem.model.experts), *errors
        ),
        (*hardware, *techniques),
    )
