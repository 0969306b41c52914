"""Rank recipes by the prior alone, on one cluster or on several."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from autotune.frameworks.targets import why_not_exported
from autotune.planning.bottlenecks import Bottleneck, LossyChoice, bottleneck_of, lossy_gains
from autotune.planning.estimate import Estimate
from autotune.planning.history import pricing
from autotune.planning.nothing_fits import explain_nothing_fits
from autotune.planning.ranking import rank
from autotune.priors.findings import Finding, findings_of
from autotune.priors.uncertainty import BORDERLINE
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput, NothingFits
from autotune.schema.request import Request

NO_EXPORT = "The best recipe has no export."
WORTH_A_RISK = 0.03  # of speed: the least lead for which a borderline recipe heads the list


@dataclass(frozen=True, kw_only=True)
class ClusterPlan:
    cluster: Cluster
    recipes_scored: int = 0
    recipes_fitting: int = 0
    passed_over: int = 0  # borderline recipes that lead a safe one by too little
    ranked: list[Estimate] = field(
        default_factory=list
    )  # fastest first; empty if `problem` says why
    front: list[Estimate] = field(
        default_factory=list
    )  # of speed against memory, if it was asked for
    safest: Estimate | None = None  # the fastest that is not borderline
    limit: Bottleneck | None = None
    lossy: list[LossyChoice] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # about the model's shape
    problem: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            **{name: getattr(self.cluster, name) for name in ("device", "devices", "name")},
            "recipes_scored": self.recipes_scored,
            "recipes_fitting": self.recipes_fitting,
            "passed_over": self.passed_over,
            "best": self.ranked[0].to_json() if self.ranked else None,
            "safest": self.safest and self.safest.to_json(),
            "limit": self.limit and asdict(self.limit),
            "lossy": [
                {"setting": each.setting, "gain": each.gain, **each.estimate.to_json()}
                for each in self.lossy
            ],
            "findings": [asdict(finding) for finding in self.findings],
            "problem": self.problem,
        }


@dataclass(frozen=True)
class ClusterVerdict:
    winner: Estimate
    too_close_to_call: list[Estimate]  # their intervals overlap the winner's


@dataclass(frozen=True, kw_only=True)
class Plan:
    clusters: list[ClusterPlan]
    notes: list[str]

    @property
    def answers(self) -> list[Estimate]:
        """One cluster's recipes, or the best recipe of each of several. Fastest first."""
        if len(self.clusters) == 1:
            return self.clusters[0].ranked
        bests = (each.ranked[0] for each in self.clusters if each.ranked)
        return sorted(bests, key=lambda estimate: estimate.prediction.step_time_s)

    @property
    def fastest(self) -> ClusterVerdict:
        return _verdict(self.answers, lambda estimate: estimate.prediction.step_time_s)

    @property
    def cheapest(self) -> ClusterVerdict | None:
        """Of those that have a price."""
        priced = [estimate for estimate in self.answers if estimate.cost_per_billion_tokens]
        return (
            _verdict(priced, lambda estimate: estimate.cost_per_billion_tokens or 0)
            if priced
            else None
        )

    def to_json(self) -> dict[str, Any]:
        answers = self.answers

        def places(verdict: ClusterVerdict) -> dict[str, Any]:
            close = [answers.index(each) for each in verdict.too_close_to_call]
            return {"index": answers.index(verdict.winner), "too_close_to_call": close}

        return {
            "recipes_scored": sum(each.recipes_scored for each in self.clusters),
            "ranked": [estimate.to_json() for estimate in answers],
            "fastest": places(self.fastest),
            "cheapest": self.cheapest and places(self.cheapest),
            "clusters": [each.to_json() for each in self.clusters],
        }


def _verdict(estimates: Sequence[Estimate], cost: Callable[[Estimate], float]) -> ClusterVerdict:
    winner, *others = sorted(estimates, key=cost)
    _, at_worst = winner.uncertainty.interval(cost(winner))
    return ClusterVerdict(
        winner,
        [other for other in others if other.uncertainty.interval(cost(other))[0] <= at_worst],
    )


def plan(requests: Sequence[Request], *, with_front: bool = False) -> Plan:
    """Raises NothingFits or BadInput only if no cluster has an answer, and then for the one with the most memory."""
    notes: list[str] = []
    clusters, errors = [], {}
    roomiest = max(
        requests, key=lambda each: each.problem.cluster.devices * each.problem.cluster.memory_bytes
    )
    for request in requests:
        notes += request.notes
        if request.baseline is not None:
            notes.append(
                "`plan` does not use a baseline. `explain` estimates one recipe, and `sweep` measures it."
            )
        try:
            clusters.append(_plan_cluster(request, notes, with_front))
        except BadInput as error:
            errors[id(request)] = error
            clusters.append(ClusterPlan(cluster=request.problem.cluster, problem=str(error)))
    if not any(each.ranked for each in clusters):
        raise errors.get(id(roomiest)) or NothingFits(explain_nothing_fits(roomiest))
    return Plan(clusters=clusters, notes=list(dict.fromkeys(notes)))


def _plan_cluster(request: Request, notes: list[str], with_front: bool) -> ClusterPlan:
    problem, likely = request.problem, request.search.likely_to_fit
    ranking = rank(
        problem,
        request.axes,
        likely,
        own_command=request.trainer.is_command,
        pricing=pricing(request, notes.append),
    )
    notes += ranking.notes
    order = ranking.fastest_first(likely)
    if not len(order):
        return ClusterPlan(
            cluster=problem.cluster, recipes_scored=len(ranking.recipes), problem="nothing fits"
        )
    times_s = ranking.estimates.step_time_s[order]
    safe = np.flatnonzero(ranking.estimates.fit_probability[order] >= BORDERLINE[1])
    not_worth_it = (
        len(safe)
        and len(order) > request.plan.top
        and times_s[safe[0]] < (1 + WORTH_A_RISK) * times_s[0]
    )
    passed_over = int(safe[0]) if not_worth_it else 0
    ranked = [Estimate.of(ranking, row) for row in order[passed_over:][: request.plan.top]]
    if reason := why_not_exported(request, ranked[0].recipe):
        notes.append(f"{NO_EXPORT} {reason}")
    return ClusterPlan(
        cluster=problem.cluster,
        recipes_scored=len(ranking.recipes),
        recipes_fitting=len(order),
        passed_over=passed_over,
        ranked=ranked,
        front=[Estimate.of(ranking, row) for row in ranking.front(likely)] if with_front else [],
        safest=Estimate.of(ranking, order[safe[0]]) if len(safe) else None,
        limit=bottleneck_of(ranking, ranked[0]),
        lossy=lossy_gains(ranking, ranked[0], likely),
        findings=findings_of(problem, ranked[0].recipe, model_only=True),
    )
