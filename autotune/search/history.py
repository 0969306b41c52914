"""A warm start learns the prior's errors from earlier runs.

The more that a run has in common with this problem, the more it says.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.priors.columns import Grid
from autotune.schema.problem import Problem
from autotune.schema.tasks import TASKS
from autotune.search.features import Features
from autotune.search.prior import Prior
from autotune.search.regression import Coefficients, Information
from autotune.search.residuals import MemoryResiduals, Observation, SpeedResiduals
from autotune.search.surrogate import Surrogate, WarmStart

# The assumed shares of the variance of the prior's errors, by what has them in common.
RELATED_VARIANCE = 0.15  # all runs with the same device, or with the same framework
SETUP_VARIANCE = 0.65  # all runs with both
PROBLEM_VARIANCE = 0.2  # the runs of one problem
# On top of those comes what may have changed since the runs.
DRIFT_VARIANCE = 0.02
DRIFT_NOISE = 0.02  # of one recipe's log(speed)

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
class Runs:
    """These are the earlier runs of one problem. Each is one row of the prior."""

    problem: Problem
    prior: Prior
    observations: Sequence[Observation]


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
    if model.experts:
        facts["imbalance"] = job.expert_imbalance or 1
    return facts


def _setup_of(problem: Problem) -> Setup:
    return problem.cluster.device, problem.framework.implementation


class History:
    """A history is what earlier runs say about the prior's errors on some problems.

    The problems differ only in their model, and all of `past` is related to them.
    """

    def __init__(self, problems: Sequence[Problem], candidates: Grid, past: Sequence[Runs]) -> None:
        self._features = Features([candidates, *(runs.prior.grid for runs in past)])
        self._same_problem: list[Runs] = []
        by_setup: dict[Setup, list[Runs]] = defaultdict(list)
        for runs in past:
            if any(is_same(runs.problem, problem) for problem in problems):
                self._same_problem.append(runs)
            else:
                by_setup[_setup_of(runs.problem)].append(runs)
        self._same_setup = by_setup.pop(_setup_of(problems[0]), [])
        self._other_setups = list(by_setup.values())
        self._speed_weights = self._learn(SpeedResiduals, past[0])
        self._memory_weights = self._learn(MemoryResiduals, past[0])

    def surrogate_for(self, prior: Prior) -> Surrogate:
        """Return a surrogate for the prior's candidates that starts from the earlier runs."""
        warm_start = WarmStart(
            features=self._features,
            speed_weights=self._speed_weights,
            memory_weights=self._memory_weights,
            observations=self._earlier_observations(prior),
        )
        return Surrogate(prior, warm_start)

    def _learn(self, kind: type[SpeedResiduals | MemoryResiduals], example: Runs) -> Coefficients:
        """Return one regression's weights, learned from the most distant runs to the nearest."""

        def residuals_of(runs: Runs) -> SpeedResiduals | MemoryResiduals:
            return kind(runs.prior, self._features.of(runs.prior.grid))

        size = residuals_of(example).features.shape[1]

        def information_on_setup(runs_of_setup: Sequence[Runs]) -> Information:
            total = Information.none(size)
            for runs in runs_of_setup:
                learned = residuals_of(runs).learn(Coefficients.unknown(size), runs.observations)
                total += learned.information().blurred(PROBLEM_VARIANCE)
            return total

        weights = Coefficients.unknown(size, RELATED_VARIANCE)
        for runs_of_setup in self._other_setups:
            weights = weights.given(information_on_setup(runs_of_setup).blurred(SETUP_VARIANCE))
        weights = weights.widened(SETUP_VARIANCE).given(information_on_setup(self._same_setup))
        weights = weights.widened(PROBLEM_VARIANCE)
        for runs in self._same_problem:
            weights = residuals_of(runs).learn(weights, runs.observations)
        return weights.widened(DRIFT_VARIANCE) if self._same_problem else weights

    def _earlier_observations(self, prior: Prior) -> list[Observation]:
        """Return one observation for each of the prior's candidates that has been run before."""
        by_row = defaultdict(list)
        for runs in self._same_problem:
            for observation in runs.observations:
                values = runs.prior.grid.row(observation.row, prior.grid.fields)
                for row in prior.grid.rows_with(values).tolist():
                    if runs.prior.limit_bytes[observation.row] == prior.limit_bytes[row]:
                        by_row[row].append(observation)
                    else:  # whether it fitted under another limit says nothing
                        by_row[row].append(replace(observation, fitted=None))
        return [_merged(row, observations) for row, observations in by_row.items()]


def _merged(row: int, observations: Sequence[Observation]) -> Observation:
    """Return several runs of one candidate as one: their median speed, and their worst memory."""
    speeds = [run.speed for run in observations if run.speed]
    peaks_bytes = [run.peak_bytes for run in observations if run.peak_bytes]
    fitted = [run.fitted for run in observations if run.fitted is not None]
    return Observation(
        row=row,
        speed=statistics.median(speeds) if speeds else None,
        noise=DRIFT_NOISE,
        peak_bytes=max(peaks_bytes, default=None),
        fitted=all(fitted) if fitted else None,
    )
