"""How far to trust a prediction: the chance of fitting, and an interval for the speed."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.evidence import Evidence, hardware_of, shipped_evidence, techniques_of
from autotune.priors.rates import achieved_rates
from autotune.schema.prediction import SAFE_TO_FIT
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

INTERVAL = 0.8
# A recipe is borderline if its chance of fitting lies between these two.
HOPELESS = 0.1
SAFE = SAFE_TO_FIT
# This logistic curve is the nearest to the normal one, and its heavier tails suit these errors.
LOGISTIC_SLOPE = 1.702

# The errors are standard deviations of log(measured / predicted).
CPU_MEMORY_ERROR = 0.04
CPU_TIME_ERROR = 0.5  # every CPU is taken for the same one
HOST_MEMORY_ERROR = 0.08
# The error in state, as a share of that in activations. Frameworks differ by only a few of the
# 16 bytes that a parameter takes.
STATE_ERROR_SHARE = 0.3
# Generation adds this. It is assumed: its pace is the host's, and completions may end early.
GENERATION_ERROR = 0.4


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


class Unseen(NamedTuple):
    """What a run has, in words, that no run behind the fit has."""

    hardware: list[str]
    techniques: list[str]


def uncertainty_of(
    problem: Problem,
    recipe: Recipe,
    transfer_share: float,
    launch_share: float,
    evidence: Evidence | None = None,
) -> Uncertainty:
    """Return the uncertainty of a recipe's predicted time, given the shares of it that wait."""
    if problem.cluster.platform == "cpu":
        return Uncertainty(CPU_TIME_ERROR, ("a CPU",))
    evidence = evidence or shipped_evidence()
    unseen = unseen_in(problem, recipe, evidence.seen)
    errors = [problem.framework.time_error]
    for name, size in exposures(problem, unseen, transfer_share, launch_share).items():
        errors.append(size * getattr(evidence, name))
    if problem.workload.generation:
        errors.append(GENERATION_ERROR)
    return Uncertainty(math.hypot(*errors), (*unseen.hardware, *unseen.techniques))


def exposures(
    problem: Problem, unseen: Unseen, transfer_share: float, launch_share: float
) -> dict[str, float]:
    """Return how much of each of the errors in `Evidence` a run has."""
    rates = achieved_rates(problem.cluster)
    crosses_nodes = problem.cluster.linked_devices < problem.cluster.devices
    is_measured = rates.link_is_measured and (rates.nic_is_measured or not crosses_nodes)
    return {
        "measured_links_error": transfer_share if is_measured else 0.0,
        "assumed_links_error": 0.0 if is_measured else transfer_share,
        "launch_error": launch_share,
        "experts_error": 1.0 if problem.model.experts else 0.0,
        "unseen_hardware_error": math.sqrt(len(unseen.hardware)),
        "unseen_technique_error": math.sqrt(len(unseen.techniques)),
    }


def unseen_in(problem: Problem, recipe: Recipe, seen: Collection[str]) -> Unseen:
    """Return the run's hardware and its techniques that are not among those seen."""
    hardware = [name for name in hardware_of(problem) if name not in seen]
    techniques = [name for name in techniques_of(problem, recipe) if name not in seen]
    # An unseen device is unseen with experts too, which adds nothing.
    return Unseen(hardware[:1], techniques)
