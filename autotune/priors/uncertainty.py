"""How far to trust a prediction: the chance of fitting, and an interval for the speed."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from autotune.priors.columns import Column
from autotune.schema.problem import Problem
from autotune.schema.recipe import DECLARATIONS, Recipe, as_typed

INTERVAL = 0.8
# A recipe is borderline if its chance of fitting lies between these two.
HOPELESS = 0.1
SAFE = 0.9
# This logistic curve is the nearest to the normal one, and its heavier tails suit these errors.
LOGISTIC_SLOPE = 1.702

# The errors are standard deviations of log(measured / predicted).
CPU_MEMORY_ERROR = 0.04
CPU_TIME_ERROR = 0.5  # every CPU is taken for the same one
HOST_MEMORY_ERROR = 0.08
# The error in state, as a share of that in activations. Frameworks differ by only a few of the
# 16 bytes that a parameter takes.
STATE_ERROR_SHARE = 0.3
# These two are assumed, since there are no runs to measure them on.
UNSEEN_HARDWARE_ERROR = 0.25
UNSEEN_TECHNIQUE_ERROR = 0.12
# Experts add this, because dispatchers and their kernels differ widely.
EXPERTS_ERROR = 0.2
# Generation adds this. It is assumed: its pace is the host's, and completions may end early.
GENERATION_ERROR = 0.4

# What the published runs behind the fit cover. Each recipe field declares its own values.
SEEN_WITH_EXPERTS = ("a100-80gb", "h100", "h200", "b200", "b300", "gb200", "gb300")
SEEN_DEVICES = (*SEEN_WITH_EXPERTS, "a100-40gb", "mi300x")
MOST_DEVICES_SEEN = 2304


def memory_error(problem: Problem, state_share: Column) -> Column:
    """Return the error of a peak of which this share is weights, gradients and optimizer state."""
    if problem.cluster.platform == "cpu":
        return CPU_MEMORY_ERROR
    return problem.framework.memory_error * (1 - (1 - STATE_ERROR_SHARE) * state_share)


def chance_above_zero(expected: Column, error: Column) -> Column:
    """Return the chance that a figure with this mean and standard deviation is positive."""
    return 0.5 + 0.5 * np.tanh(LOGISTIC_SLOPE / 2 * expected / error)


def chance_of_fitting(need_bytes: Column, capacity_bytes: Column, error: Column) -> Column:
    """Return the chance that the real need is within the capacity."""
    return chance_above_zero(np.log(capacity_bytes / np.maximum(1, need_bytes)), error)


def capacity_to_fit(need_bytes: float, chance: float, error: float) -> float:
    """Return the capacity in bytes at which `chance_of_fitting` gives this chance."""
    return float(need_bytes * (chance / (1 - chance)) ** (error / LOGISTIC_SLOPE))


def fit_verdict(chance: float) -> str:
    """Return the chance of fitting in words."""
    if chance < HOPELESS:
        return "does not fit"
    return "borderline" if chance < SAFE else "fits"


@dataclass(frozen=True)
class Uncertainty:
    """How far off a predicted time may be, and why."""

    error: float
    unlike: tuple[str, ...]
    """What sets this job apart from every run behind the fit."""

    def interval(self, figure: float) -> tuple[float, float]:
        """Return the bounds that hold the real figure with a chance of INTERVAL."""
        factor = math.exp(NormalDist().inv_cdf(0.5 + INTERVAL / 2) * self.error)
        return figure / factor, figure * factor


def uncertainty_of(problem: Problem, recipe: Recipe) -> Uncertainty:
    """Return the uncertainty of a recipe's predicted time."""
    if problem.cluster.platform == "cpu":
        return Uncertainty(CPU_TIME_ERROR, ("a CPU",))
    hardware, techniques = _unseen_hardware(problem), _unseen_techniques(problem, recipe)
    errors = [problem.framework.time_error]
    if problem.model.experts:
        errors.append(EXPERTS_ERROR)
    if problem.workload.generation:
        errors.append(GENERATION_ERROR)
    errors += [UNSEEN_HARDWARE_ERROR for _ in hardware]
    errors += [UNSEEN_TECHNIQUE_ERROR for _ in techniques]
    return Uncertainty(math.hypot(*errors), (*hardware, *techniques))


def _unseen_hardware(problem: Problem) -> list[str]:
    device = problem.cluster.device
    if device not in SEEN_DEVICES:
        return [device]
    if problem.model.experts and device not in SEEN_WITH_EXPERTS:
        return [f"experts on {device}"]
    return []


def _unseen_techniques(problem: Problem, recipe: Recipe) -> list[str]:
    techniques = []
    for field, declared in DECLARATIONS.items():
        value = getattr(recipe, field)
        if declared.in_published_runs is not None and value not in declared.in_published_runs:
            techniques.append(f"{field}={as_typed(value)}")
    if problem.job.adapter == "dora":
        techniques.append("adapter=dora")
    if problem.job.task != "lm":
        techniques.append(f"task={problem.job.task}")
    if problem.job.lengths:
        techniques.append("sequences that differ in length")
    if problem.cluster.devices > MOST_DEVICES_SEEN:
        techniques.append(f"more than {MOST_DEVICES_SEEN:,} devices")
    return techniques
