"""Learn the prior's errors from earlier runs. The more a run has in common with this problem, the more it says."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from autotune.priors.columns import Grid
from autotune.schema.problem import Problem
from autotune.search.features import Features
from autotune.search.prior import Prior
from autotune.search.regression import Coefficients, Readings
from autotune.search.residuals import MemoryResiduals, Observation, SpeedResiduals
from autotune.search.surrogate import Experience, Surrogate

# Where the variance of the prior's errors comes from. Assumed.
OF_RELATED_SETTINGS = 0.15  # those with the same device or the same framework
OF_THE_SETTING = 0.65  # this device with this framework
OF_THE_PROBLEM = 0.2
OF_THE_DAY = 0.02  # on top: what may have changed since
DAY_NOISE = 0.02  # of one recipe's speed

SIZES = (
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


@dataclass(frozen=True)
class Runs:
    """Earlier runs of one problem: one row of the prior each."""

    problem: Problem
    prior: Prior
    observations: Sequence[Observation]


def is_related(one: Problem, other: Problem) -> bool:
    if (one.cluster.platform == "cpu") != (other.cluster.platform == "cpu"):
        return False
    return one.cluster.device == other.cluster.device or one.framework.name == other.framework.name


def is_same(one: Problem, other: Problem) -> bool:
    """By what a run table states."""

    def key(problem: Problem) -> tuple[object, ...]:
        job, cluster = problem.job, problem.cluster
        sizes = (getattr(problem.model, name) for name in SIZES)
        adapters = job.adapter != "none" and (job.lora_rank, job.lora_targets)
        lengths = job.lengths and (round(job.lengths.mean), job.packing)
        work = (
            problem.model.flops_per_token(job.seq_len),
            job.seq_len,
            job.global_batch,
            adapters,
            lengths,
        )
        network = cluster.nodes > 1 and cluster.nic_gbps_per_node
        imbalance = problem.model.experts and (job.expert_imbalance or 1)
        return (
            *_setting(problem),
            *sizes,
            *work,
            imbalance,
            job.adapter,
            cluster.devices,
            cluster.nodes,
            network,
        )

    return key(one) == key(other)


def _setting(problem: Problem) -> tuple[str, str]:
    return problem.cluster.device, problem.framework.name


class History:
    def __init__(self, problems: Sequence[Problem], candidates: Grid, past: Sequence[Runs]) -> None:
        """`problems` differ only in their model. Every one of `past` is related to them."""
        traits = Features([candidates, *(runs.prior.grid for runs in past)])
        self._same: list[Runs] = []
        others: dict[tuple[str, str], list[Runs]] = defaultdict(list)
        for runs in past:
            same = any(is_same(runs.problem, problem) for problem in problems)
            (self._same if same else others[_setting(runs.problem)]).append(runs)
        siblings = others.pop(_setting(problems[0]), [])

        def learned(kind: type[SpeedResiduals | MemoryResiduals]) -> Coefficients:
            def gap(runs: Runs) -> SpeedResiduals | MemoryResiduals:
                return kind(runs.prior, traits.of(runs.prior.grid))

            def about_their_setting(problems_runs: Iterable[Runs]) -> Readings:
                alone = (
                    gap(runs).learn(Coefficients.unknown(size), runs.observations)
                    for runs in problems_runs
                )
                return sum(
                    (each.evidence().blurred(OF_THE_PROBLEM) for each in alone), Readings.none(size)
                )

            size = gap(past[0]).features.shape[1]
            weights = Coefficients.unknown(size, OF_RELATED_SETTINGS)
            for related in others.values():
                weights = weights.given(about_their_setting(related).blurred(OF_THE_SETTING))
            weights = (
                weights.widened(OF_THE_SETTING)
                .given(about_their_setting(siblings))
                .widened(OF_THE_PROBLEM)
            )
            for runs in self._same:
                weights = gap(runs).learn(weights, runs.observations)
            return weights.widened(OF_THE_DAY * bool(self._same))

        self._experience = Experience(
            traits=traits, speed=learned(SpeedResiduals), memory=learned(MemoryResiduals)
        )

    def belief(self, prior: Prior) -> Surrogate:
        return Surrogate(prior, replace(self._experience, recalled=self._recalled(prior)))

    def _recalled(self, prior: Prior) -> list[Observation]:
        """One observation for each candidate that has been run before."""
        by_row = defaultdict(list)
        for runs in self._same:
            for each in runs.observations:
                for row in prior.grid.rows_with(
                    runs.prior.grid.row(each.row, prior.grid.fields)
                ).tolist():
                    same_limit = runs.prior.limit_bytes[each.row] == prior.limit_bytes[row]
                    by_row[row].append(each if same_limit else replace(each, fitted=None))
        return [
            Observation(
                row=row,
                speed=statistics.median([each.speed for each in seen if each.speed] or [0]) or None,
                noise=DAY_NOISE,
                peak_bytes=max(each.peak_bytes or 0 for each in seen) or None,
                fitted=min((each.fitted for each in seen if each.fitted is not None), default=None),
            )
            for row, seen in by_row.items()
        ]
