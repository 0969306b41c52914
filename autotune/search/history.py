"""A warm start learns the prior's errors from earlier runs.

The more that a run has in common with this problem, the more it says.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from autotune.schema.problem import Problem
from autotune.schema.tasks import TASKS
from autotune.search.errors import Errors, local_correlation
from autotune.search.features import Features
from autotune.search.hypotheses import LOG_CHANCES
from autotune.search.observations import MEMORY, TIME, ObservedRuns, Quantity
from autotune.search.prior import Prior
from autotune.search.regression import Array, Coefficients, square_root
from autotune.search.residuals import Misfit, Residuals
from autotune.search.surrogate import Surrogate, WarmStart


class Sharing(NamedTuple):
    """These are the shares of an error's variance, by what has them in common. They add up to 1."""

    framework: float
    device: float
    setup: float
    """The same framework on the same device."""
    near_in_framework: float = 0
    """Problems of like sizes in the same framework."""
    near_in_setup: float = 0
    problem: float = 0


# A factor on all steps belongs to the machine and the software. The other errors vary with the job.
OF_INTERCEPT = Sharing(framework=0.6, device=0.1, setup=0.28, problem=0.02)
OF_OTHER_FEATURES = Sharing(
    framework=0.3, device=0.1, setup=0.2, near_in_framework=0.2, near_in_setup=0.15, problem=0.05
)
# Problems are still near if their parameters, length and devices differ by so many doublings.
NEAR_DOUBLINGS = 4
EXPERTS_IN_DOUBLINGS = 3
# The algebra grows with the cube of the runs, and those beyond the nearest add little.
MOST_RUNS_OF_OTHER_PROBLEMS = 100

MODEL_SIZES = (
    "layers",
    "hidden",
    "heads",
    "kv_heads",
    "head_dim",
    "vocab",
    "experts",
    "sliding_window",
    "parameters",
)

Setup = tuple[str, object]
"""A device, and the implementation of a framework."""


@dataclass(frozen=True)
class Runs(ObservedRuns):
    """These are the earlier runs of one problem."""

    problem: Problem


def is_related(one: Problem, other: Problem) -> bool:
    """Return whether the two share a device or a framework. A CPU is never related to a GPU."""
    if (one.cluster.platform == "cpu") != (other.cluster.platform == "cpu"):
        return False
    same_device = one.cluster.device == other.cluster.device
    return same_device or one.framework.implementation == other.framework.implementation


def is_same(one: Problem, other: Problem) -> bool:
    """Return whether the two are the same problem, as far as a run table states it."""
    return _stated_facts(one) == _stated_facts(other)


def _stated_facts(problem: Problem) -> dict[str, object]:
    model = problem.model
    job = problem.job
    cluster = problem.cluster
    facts: dict[str, object] = {
        "setup": _setup_of(problem),
        "sizes": [getattr(model, name) for name in MODEL_SIZES],
        "work": (model.flops_per_token(job.seq_len), job.seq_len, job.global_batch, job.adapter),
        "devices": (cluster.devices, cluster.nodes),
    }
    if job.adapter != "none":
        facts["adapters"] = (job.lora_rank, job.lora_targets)
    if job.task != "lm":
        facts["task"] = (job.task, [getattr(job, name) for name in TASKS[job.task].settings])
    if model.architecture or model.stack.tower_layers:
        facts["built"] = (model.architecture, model.parameters)
        facts["towers"] = (job.image_tokens, job.freeze_vision, job.source_len)
    if job.lengths:
        facts["lengths"] = (round(job.lengths.mean), job.packing)
    if cluster.nodes > 1:
        facts["network"] = cluster.nic_gbps_per_node
    if cluster.pools:
        pools = [(pool.name, pool.device, pool.devices) for pool in cluster.pools]
        facts["pools"] = (pools, cluster.pool_link)
    if model.experts:
        facts["imbalance"] = job.expert_imbalance or 1
    return facts


def _setup_of(problem: Problem) -> Setup:
    return problem.cluster.device, problem.framework.implementation


class History:
    """A history is what earlier runs say about the prior's errors on some problems.

    The problems differ only in their model, and all of `past` is related to them.
    """

    def __init__(self, problems: Sequence[Problem], past: Sequence[Runs]) -> None:
        self._problem = problems[0]
        same_problem, others = [], []
        for runs in past:
            if any(is_same(runs.problem, problem) for problem in problems):
                same_problem.append(runs)
            else:
                others.append(runs)
        self._start = WarmStart(same_problem=same_problem)
        if others:
            others = self._nearest(others)
            features = Features([runs.prior.grid for runs in others])
            time_weights, time_misfit = self._learn(TIME, others, features)
            memory_weights, _ = self._learn(MEMORY, others, features)
            self._start = WarmStart(
                features=features.all,
                time_weights=time_weights,
                memory_weights=memory_weights,
                time_misfit=time_misfit,
                same_problem=same_problem,
            )

    def surrogate_for(self, prior: Prior) -> Surrogate:
        """Return a surrogate for the prior's candidates that starts from the earlier runs."""
        return Surrogate(prior, self._start)

    def _nearest(self, others: Sequence[Runs]) -> list[Runs]:
        """Return the runs that have the most in common with this problem, up to the limit."""
        problems = [self._problem, *(runs.problem for runs in others)]
        shared = _shared_variance(problems, OF_OTHER_FEATURES)[0, 1:]
        nearest, runs_left = [], MOST_RUNS_OF_OTHER_PROBLEMS
        for index in np.argsort(-shared, kind="stable"):
            runs = others[index]
            nearest.append(replace(runs, observations=runs.observations[:runs_left]))
            runs_left -= len(nearest[-1].observations)
            if not runs_left:
                break
        return nearest

    def _learn(
        self, quantity: Quantity, others: Sequence[Runs], features: Features
    ) -> tuple[Coefficients, Misfit]:
        """Return this problem's weights, given the runs of the others, and those runs' misfit."""
        parts = [quantity.of_earlier(runs, features) for runs in others]
        errors = Errors.joined([errors for errors, _ in parts])
        readings = [reading for _, readings in parts for reading in readings]
        problem_of_run = np.repeat(np.arange(len(others)), [len(errors) for errors, _ in parts])
        problems = [self._problem, *(runs.problem for runs in others)]

        # A run's residual follows this problem's weights in part. The rest gets weights of its own.
        linear = errors.features.astype(float)
        rest = np.zeros((len(errors), len(errors)))
        for columns, sharing in ((slice(1), OF_INTERCEPT), (slice(1, None), OF_OTHER_FEATURES)):
            shared = _shared_variance(problems, sharing)
            with_this = shared[0, 1:][problem_of_run]
            with_each_other = shared[1:, 1:][np.ix_(problem_of_run, problem_of_run)]
            products = linear[:, columns] @ linear[:, columns].T
            rest += (with_each_other - np.outer(with_this, with_this)) * products
            linear[:, columns] *= with_this[:, None]
        local = np.outer(errors.local, errors.local)
        local *= local_correlation(errors.squared_distances(errors))
        rest += local * (problem_of_run[:, None] == problem_of_run)
        # A hidden cause lies in one cluster or in one framework.
        same_setup = np.array(
            [_setup_of(runs.problem) == _setup_of(self._problem) for runs in others]
        )
        seen_from_here = replace(
            errors,
            features=np.hstack([linear, square_root(rest)]),
            effects=errors.effects * same_setup[problem_of_run, None],
            local=np.zeros(len(errors)),
        )
        start = Coefficients.unknown(LOG_CHANCES)
        learned = Residuals(start, quantity.loadings, seen_from_here, readings)
        return learned.weights.resized(linear.shape[1]), learned.misfit(learned.weights.chances)


def _shared_variance(problems: Sequence[Problem], sharing: Sharing) -> Array:
    """Return the share of the variance of the prior's errors that each two problems share."""
    same_framework = _are_equal([problem.framework.implementation for problem in problems])
    same_device = _are_equal([problem.cluster.device for problem in problems])
    sizes = np.array([_sizes_of(problem) for problem in problems])
    squared_distances = ((sizes[:, None] - sizes) ** 2).sum(axis=-1)
    nearness = np.exp(-squared_distances / (2 * NEAR_DOUBLINGS**2))
    in_framework = sharing.framework + sharing.near_in_framework * nearness
    in_setup = sharing.setup + sharing.near_in_setup * nearness
    shared: Array = (
        in_framework * same_framework
        + sharing.device * same_device
        + in_setup * (same_framework & same_device)
        + sharing.problem * np.eye(len(problems))
    )
    return shared


def _are_equal(values: Sequence[object]) -> Array:
    codes = np.array([values.index(value) for value in values])
    equal: Array = codes[:, None] == codes
    return equal


def _sizes_of(problem: Problem) -> list[float]:
    """Return the sizes by which problems are near each other, in doublings."""
    sizes = [problem.model.parameters, problem.job.seq_len, problem.cluster.devices]
    return [*np.log2(sizes), EXPERTS_IN_DOUBLINGS if problem.model.experts else 0]
