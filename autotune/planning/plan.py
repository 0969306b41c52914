"""A plan answers each question that its settings ask, by the prior alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from autotune.inputs.config.comparisons import ReferenceRequest, RefusedRequest, refused
from autotune.inputs.config.largest import OpenRequest
from autotune.inputs.config.unsized import UnsizedRequest
from autotune.planning.cluster_plan import ClusterPlan, plan_clusters, without_emulating_clusters
from autotune.planning.data_summary import DataSummary, summarise_data
from autotune.planning.estimate import Estimate
from autotune.planning.fewest_devices import Fewest, with_fewest_devices
from autotune.planning.job_choice import job_to_take
from autotune.planning.largest import Largest, with_largest_sizes
from autotune.planning.offers import RankedOffers, rank_offers
from autotune.planning.set_apart import (
    least_peaks,
    left_out_techniques,
    with_comparable_techniques,
)
from autotune.planning.what_if import WhatIf, what_ifs
from autotune.schema.errors import AutotuneError, BadInput, NothingFits
from autotune.schema.request import Request
from autotune.schema.tabular import Tabular


@dataclass(frozen=True)
class ClusterVerdict:
    """The best of a plan's answers by one measure, and those whose intervals overlap its own."""

    winner: Estimate
    too_close_to_call: list[Estimate]


@dataclass(frozen=True, kw_only=True)
class Plan(Tabular):
    """The result of `autotune plan`: a ranking for each job and cluster that was asked about."""

    clusters: list[ClusterPlan]
    notes: list[str]
    fewest: list[Fewest] = field(default_factory=list)
    """The answers to `cluster.devices=min`."""
    largest: list[Largest] = field(default_factory=list)
    """The answers to `job.seq_len=max` or `recipe.micro_batch=max`."""
    dataset: DataSummary | None = None
    """What `job.dataset` holds, and what that means for the job."""
    offers: RankedOffers | None = None
    """The rows of `plan.prices`, the cheapest first."""

    @property
    def answers(self) -> list[Estimate]:
        """One cluster's recipes, or the best recipe of each of several. The fastest is first."""
        if len(self.clusters) == 1:
            return self.clusters[0].ranked
        bests = [cluster.ranked[0] for cluster in self.clusters if cluster.ranked]
        return sorted(bests, key=_seconds_per_token)

    def entry_of(self, answer: Estimate) -> ClusterPlan:
        """Return the entry of `clusters` that one of the answers comes from."""
        # Two entries may have equal estimates, if what they compare changes nothing.
        return next(entry for entry in self.clusters if any(own is answer for own in entry.ranked))

    @property
    def compared_keys(self) -> list[str]:
        """The `job` keys and the cluster's figures that have lists."""
        return list(self.clusters[0].compared)

    @property
    def what_ifs(self) -> list[WhatIf]:
        """The entries in the order of a listed figure, for each job and cluster."""
        return what_ifs(self.clusters, seeks_fewest=bool(self.fewest))

    @property
    def recommended(self) -> ClusterPlan:
        """The entry that a comparison of jobs, or of a figure's values, advises.

        With a list on a figure it is the least that is enough, for the first job and cluster that
        has a recipe. `largest` and `offers` have their own answers.
        """
        enough = (what_if.enough for what_if in self.what_ifs if what_if.enough)
        return next(enough, None) or job_to_take(self.clusters)

    @property
    def recipes_scored(self) -> int:
        """The number of legal recipes on all the clusters together."""
        return sum(cluster.recipes_scored for cluster in self.clusters)

    @property
    def fastest(self) -> ClusterVerdict:
        """The answer with the highest throughput."""
        return _verdict(self.answers, _seconds_per_token)

    @property
    def cheapest(self) -> ClusterVerdict | None:
        """The answer with the cheapest token, among the clusters that have a price."""
        if self.offers:
            job = next(job for job in self.offers.jobs if self.offers.quotes[0] in job.quotes)
            return ClusterVerdict(job.cheapest.estimate, [q.estimate for q in job.close_in_cost])
        priced = [estimate for estimate in self.answers if estimate.cost_per_billion_tokens]
        if not priced:
            return None
        return _verdict(priced, lambda estimate: estimate.cost_per_billion_tokens or 0)

    def to_json(self) -> dict[str, Any]:
        """Return the document that `plan --json` prints."""
        answers = self.answers
        indices = {id(estimate): index for index, estimate in enumerate(answers)}

        def as_indices(verdict: ClusterVerdict) -> dict[str, Any]:
            close = [indices[id(estimate)] for estimate in verdict.too_close_to_call]
            return {"index": indices[id(verdict.winner)], "too_close_to_call": close}

        return {
            "recipes_scored": self.recipes_scored,
            "ranked": [self.entry_of(one).estimate_json(one) for one in answers],
            "fastest": as_indices(self.fastest),
            "cheapest": as_indices(self.cheapest) if self.cheapest else None,
            "clusters": [cluster.to_json() for cluster in self.clusters],
            "what_if": [what_if.to_json() for what_if in self.what_ifs],
            "largest": [answer.to_json() for answer in self.largest],
            "dataset": self.dataset.to_json() if self.dataset else None,
            "offers": self.offers.to_json() if self.offers else None,
        }


def plan(requests: Sequence[Request], *, with_front: bool = False) -> Plan:
    """Return the plan for these requests. Raise NothingFits or BadInput if none has an answer."""
    references = [one.problem.cluster for one in requests if isinstance(one, ReferenceRequest)]
    asked = [request for request in requests if not isinstance(request, ReferenceRequest)]
    techniques = asked[0].axes["technique"]
    try:
        sized, fewest = _with_fewest_of_each_mix(list(map(with_comparable_techniques, asked)))
        sized, largest = with_largest_sizes(sized)
        clusters, notes = plan_clusters(sized, with_front=with_front, references=references)
    except NothingFits as error:  # A technique that was left out may well fit.
        lines = [str(error), *left_out_techniques(asked[0])]
        if len(asked) == 1 and not isinstance(asked[0], OpenRequest | UnsizedRequest):
            lines += least_peaks(asked[0], techniques)
        raise NothingFits("\n".join(lines)) from error
    if len(clusters) == 1 and not largest:
        notes += least_peaks(clusters[0].request, techniques)
    if not largest:  # That question is about memory, which compares whatever the speed.
        clusters = without_emulating_clusters(clusters)
        fewest = [answer for answer in fewest if not answer.best.emulates_technique] or fewest
    return Plan(
        clusters=clusters,
        notes=notes,
        fewest=fewest,
        largest=largest,
        dataset=summarise_data(clusters),
        offers=rank_offers(clusters),
    )


def _with_fewest_of_each_mix(requests: Sequence[Request]) -> tuple[list[Request], list[Fewest]]:
    """Answer `cluster.devices=min`. A mix of values that has no answer stays, with the reason."""
    sized: list[Request] = []
    answers: list[Fewest] = []
    errors: list[AutotuneError] = []
    for mix, group in groupby(requests, key=lambda request: request.compared):
        of_mix = list(group)
        try:
            found, fewest = with_fewest_devices(of_mix)
        except (BadInput, NothingFits) as error:
            errors.append(error)
            found, fewest = [refused(request, mix, str(error)) for request in of_mix], []
        sized += found
        answers += fewest
    if all(isinstance(request, RefusedRequest) for request in sized):
        raise errors[0]
    return sized, answers


def _seconds_per_token(estimate: Estimate) -> float:
    return 1 / estimate.tokens_per_s


def _verdict(estimates: Sequence[Estimate], cost: Callable[[Estimate], float]) -> ClusterVerdict:
    winner, *others = sorted(estimates, key=cost)
    _, at_worst = winner.uncertainty.interval(cost(winner))
    close = [other for other in others if other.uncertainty.interval(cost(other))[0] <= at_worst]
    return ClusterVerdict(winner, close)
