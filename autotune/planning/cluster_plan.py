"""Rank the recipes of one job on one cluster, by the prior alone."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from autotune.frameworks.legality import why_not_exported
from autotune.inputs.commands.stacks import edited, unrun_stack
from autotune.inputs.commands.words import command_of
from autotune.inputs.config.comparisons import RefusedRequest, typed_settings
from autotune.inputs.config.keys import is_figure
from autotune.planning.bottlenecks import Bottleneck, bottleneck_of
from autotune.planning.estimate import Estimate
from autotune.planning.figures import figure_of, has_own_figure, own_cluster
from autotune.planning.history import estimator_for
from autotune.planning.lossy import LossyChoice, lossy_gains
from autotune.planning.memory_needed import MemorySuggester
from autotune.planning.no_plan import no_plan_error
from autotune.planning.pools_alone import PoolAlone, better_alone, pools_alone
from autotune.planning.ranker import Ranker
from autotune.planning.ranking import Estimator, Ranking
from autotune.priors.columns import Recipes
from autotune.priors.findings import Finding, findings_of
from autotune.priors.uncertainty import SAFE
from autotune.schema.cluster import Cluster
from autotune.schema.comparable import ONLY_EMULATED
from autotune.schema.errors import BadInput
from autotune.schema.request import Request
from autotune.schema.tuned import Edit
from autotune.schema.units import GIB

JOB_KEYS_IN_JSON = ("seq_len", "global_batch", "adapter", "task")
MOST_ROWS_WITH_ADVICE = 12  # Each that does not fit takes another search.
NO_EXPORT = "The best recipe has no export."
UNUSED_BASELINE = (
    "`plan` does not estimate a baseline. `plan -- COMMAND` does, and `sweep` measures it."
)


@dataclass(frozen=True, kw_only=True)
class ClusterPlan:
    """The best recipes of one job on one cluster, with advice about the first."""

    request: Request = field(repr=False)
    recipes_scored: int = 0
    recipes_fitting: int = 0
    passed_over: int = 0
    """The number of borderline recipes that are faster than the recommended one."""
    ranked: list[Estimate] = field(default_factory=list)
    """The recommended recipe, and then the best of other layouts. If none, `problem` says why."""
    front: list[Estimate] = field(default_factory=list)
    """The Pareto front of speed against memory, if it was asked for."""
    safest: Estimate | None = None
    """The fastest recipe that is not borderline."""
    borderline: Estimate | None = None
    """The fastest recipe that is likely to fit, if it was passed over for a safe one."""
    limit: Bottleneck | None = None
    """What holds the best recipe back."""
    lossy: list[LossyChoice] = field(default_factory=list)
    """The choices that would be faster, but change what is learned."""
    findings: list[Finding] = field(default_factory=list)
    """The sizing rules that the model's shape breaks."""
    problem: str | None = None
    """Why this cluster has no recipe."""
    yours: Estimate | None = None
    """The estimate of the command after `--`, as it is."""
    edits: tuple[Edit, ...] = ()
    """What turns that command into the best recipe."""
    pools_alone: list[PoolAlone] = field(default_factory=list)
    """What each pool of a mixed cluster does alone, the fastest first."""
    least_peak_bytes: float | None = None
    """The lowest peak of any recipe, if none fits."""
    would_fit_with: str | None = None
    """The setting of the host's or the device's memory with which a compared job would fit."""
    own_cluster: Cluster | None = field(default=None, repr=False)
    """The cluster as its preset or file has it, if the plan lists values of a figure."""

    @property
    def compared(self) -> dict[str, Any]:
        """The value that this entry takes from each list on a `job` key or a figure."""
        return dict(self.request.compared)

    @property
    def fits_safely(self) -> bool:
        """Whether there is a recommended recipe, and it is not borderline."""
        return bool(self.ranked) and self.ranked[0].prediction.fit_probability >= SAFE

    @property
    def is_refused(self) -> bool:
        """Whether those values gave no job and cluster to plan. The request is then a stand-in."""
        return isinstance(self.request, RefusedRequest)

    @property
    def is_hypothetical(self) -> bool:
        """Whether a listed figure is not the cluster's own."""
        figures = [] if self.is_refused else filter(is_figure, self.compared)
        return not all(has_own_figure(self.cluster, self.own_cluster, key) for key in figures)

    @property
    def varies_the_host(self) -> bool:
        """Whether a listed figure is the host's, so that offload is always searched."""
        return _varies_the_host(self.request)

    def estimate_json(self, estimate: Estimate) -> dict[str, Any]:
        """Return one of this entry's estimates. It says if it is compared or hypothetical."""
        marks = self.compared_json()
        return estimate.to_json() | (marks if any(marks.values()) else {})

    def compared_json(self) -> dict[str, Any]:
        """Return the keys that tell this entry from the others. A size is in bytes."""
        settings = self.compared
        if not self.is_refused:
            settings |= {key: figure_of(self.cluster, key) for key in settings if is_figure(key)}
        is_named_so = "hypothetical" in self.cluster.label.lower()
        return {"compared": settings, "hypothetical": self.is_hypothetical or is_named_so}

    @property
    def cluster(self) -> Cluster:
        """The cluster that was planned for."""
        return self.request.problem.cluster

    def to_json(self) -> dict[str, Any]:
        """Return one entry of `clusters` in the plan's document."""
        return {
            "device": self.cluster.device,
            "devices": self.cluster.devices,
            "name": self.cluster.name,
            "job": self._job_json(),
            **self.compared_json(),
            "recipes_scored": self.recipes_scored,
            "recipes_fitting": self.recipes_fitting,
            "passed_over": self.passed_over,
            "best": self.estimate_json(self.ranked[0]) if self.ranked else None,
            "safest": self.estimate_json(self.safest) if self.safest else None,
            "borderline": self.estimate_json(self.borderline) if self.borderline else None,
            "limit": asdict(self.limit) if self.limit else None,
            "lossy": [choice.to_json() for choice in self.lossy],
            "findings": [asdict(finding) for finding in self.findings],
            "problem": self.problem,
            "least_peak_gib": self.least_peak_bytes and self.least_peak_bytes / GIB,
            "would_fit_with": self.would_fit_with,
            **self._command_json(),
            **self._pools_json(),
        }

    def _job_json(self) -> dict[str, Any]:
        job = {name: getattr(self.request.problem.job, name) for name in JOB_KEYS_IN_JSON}
        if not self.is_refused:
            return job
        return {name: self.compared.get(f"job.{name}", value) for name, value in job.items()}

    def _pools_json(self) -> dict[str, Any]:
        if not self.cluster.pools:
            return {}
        stages = None
        if self.ranked:
            best = self.ranked[0]
            stages = [
                "+".join(dict.fromkeys(names)) for names in best.problem.stage_pools(best.recipe)
            ]
        gbps, fabric = self.cluster.pool_link
        better = better_alone(self.pools_alone)
        return {
            "pools": [
                {"name": pool.name, "device": pool.device, "devices": pool.devices}
                for pool in self.cluster.pools
            ],
            "pool_link": {
                "gbps_per_node": gbps,
                "fabric": fabric,
                "assumed": self.cluster.pool_link_gbps_per_node is None,
            },
            "stage_pools": stages,
            "pools_alone": [alone.to_json() for alone in self.pools_alone],
            "better_alone": better.pool if better else None,
        }

    def _command_json(self) -> dict[str, Any]:
        if self.yours is None:
            return {}
        return {"yours": self.yours.to_json(), "edits": [edit.to_json() for edit in self.edits]}


def plan_clusters(
    requests: Sequence[Request], *, with_front: bool, references: Sequence[Cluster] = ()
) -> tuple[list[ClusterPlan], list[str]]:
    """Return the plan of each request, and notes for the user.

    Raise NothingFits or BadInput only if no cluster has an answer, and then for the cluster with
    the most memory. The `references` are the clusters with their own figures.
    """
    valid = [request for request in requests if not isinstance(request, RefusedRequest)]
    largest = max(valid, key=_total_memory_bytes)
    real_problems = [_on_own_cluster(request, references).problem for request in valid]
    error_of_largest = None
    notes: list[str] = []
    clusters = []
    for request in requests:
        notes += request.notes
        if isinstance(request, RefusedRequest):
            clusters.append(ClusterPlan(request=request, problem=request.reason))
            continue
        is_baseline_used = request.trainer.capabilities.edits_command or request.search.history
        if request.baseline is not None and not is_baseline_used:
            notes.append(UNUSED_BASELINE)
        # Earlier runs were on the real hardware. Read as runs on a what-if, they would undo it.
        estimator = estimator_for(_on_own_cluster(request, references), notes.append, real_problems)
        try:
            planned = _plan_cluster(
                request, estimator, notes, with_front, advises=len(valid) <= MOST_ROWS_WITH_ADVICE
            )
        except BadInput as error:
            planned = ClusterPlan(request=request, problem=str(error))
            if request is largest:
                error_of_largest = error
        compared = pools_alone(request, estimator, planned.safest)
        own = own_cluster(request.problem.cluster, references)
        clusters.append(replace(planned, pools_alone=compared, own_cluster=own))
    if any(cluster.ranked for cluster in clusters):
        return clusters, list(dict.fromkeys(notes))
    alone = better_alone(clusters[requests.index(largest)].pools_alone)
    raise no_plan_error(largest, error_of_largest, alone)


def without_emulating_clusters(clusters: list[ClusterPlan]) -> list[ClusterPlan]:
    """Return the plans with no ranking where the technique is emulated, unless it is in all."""

    def is_emulating(planned: ClusterPlan) -> bool:
        return any(estimate.emulates_technique for estimate in planned.ranked)

    if not any(planned.ranked and not is_emulating(planned) for planned in clusters):
        return clusters
    return [_unranked(planned) if is_emulating(planned) else planned for planned in clusters]


def _unranked(planned: ClusterPlan) -> ClusterPlan:
    reason = f"{planned.ranked[0].recipe.technique} {ONLY_EMULATED}"
    return ClusterPlan(request=planned.request, own_cluster=planned.own_cluster, problem=reason)


def _varies_the_host(request: Request) -> bool:
    return any(key.startswith(("cluster.host_", "cluster.disk")) for key, _ in request.compared)


def _on_own_cluster(request: Request, references: Sequence[Cluster]) -> Request:
    own = own_cluster(request.problem.cluster, references)
    return replace(request, problem=replace(request.problem, cluster=own)) if own else request


def _plan_cluster(
    request: Request, estimator: Estimator, notes: list[str], with_front: bool, *, advises: bool
) -> ClusterPlan:
    problem = request.problem
    likely = request.search.likely_to_fit
    ranker = replace(Ranker.for_plan(request), searches_offload=_varies_the_host(request))
    ranking = ranker.rank(problem, request.axes, likely, estimator)
    notes += ranking.notes
    order = ranking.fastest_first(likely)
    if not len(order):
        smallest = Estimate.of(ranking, int(np.argmin(ranking.estimates.memory_use)))
        would_fit_with = None
        # The advice is by the prior alone, which earlier runs may have overruled.
        if advises and request.compared and not (request.offer or request.search.history):
            would_fit_with = MemorySuggester(request, ranker).least_memory(smallest)
        return ClusterPlan(
            request=request,
            recipes_scored=len(ranking.recipes),
            problem="nothing fits",
            least_peak_bytes=smallest.prediction.peak_bytes,
            would_fit_with=would_fit_with,
        )

    fit_probability = ranking.estimates.fit_probability[order]
    safe_rows = order[fit_probability >= SAFE]
    required = ranking.probability_to_recommend(request.search)
    passed_over = int(np.argmax(fit_probability >= required))
    rows = ranking.varied(order[passed_over:], request.plan.top)
    ranked = [Estimate.of(ranking, row) for row in rows]
    best = ranked[0]
    yours, edits = _of_the_command(request, ranking, best)
    if yours is None and (reason := why_not_exported(request, best.recipe)):
        settings = " ".join(typed_settings(dict(request.compared)))
        note = f"{NO_EXPORT} {reason}"
        notes.append(f"With {settings}: {note}" if settings else note)
    front_rows = ranking.pareto_front(likely) if with_front else ()
    return ClusterPlan(
        request=request,
        recipes_scored=len(ranking.recipes),
        recipes_fitting=len(order),
        passed_over=passed_over,
        ranked=ranked,
        front=[Estimate.of(ranking, row) for row in front_rows],
        safest=Estimate.of(ranking, safe_rows[0]) if len(safe_rows) else None,
        borderline=Estimate.of(ranking, order[0]) if passed_over else None,
        limit=bottleneck_of(ranking, best),
        lossy=lossy_gains(ranking, best, required, ranker.stage_choices(problem, request.axes)),
        findings=findings_of(problem, best.recipe, model_only=True),
        yours=yours,
        edits=edits,
    )


def _of_the_command(
    request: Request, ranking: Ranking, best: Estimate
) -> tuple[Estimate | None, tuple[Edit, ...]]:
    """Return the estimate of the user's own command, if there is one, and its edits to the best."""
    if request.baseline is None or not request.trainer.capabilities.edits_command:
        return None, ()
    baseline = replace(request.baseline, extra=())
    yours = Estimate.of(ranking.with_recipes(request.problem, Recipes.of([baseline])), 0)
    stack = unrun_stack(command_of(request.trainer))
    return yours, tuple(edited(stack, Path(), request.problem, baseline, best.recipe).edits)


def _total_memory_bytes(request: Request) -> float:
    cluster = request.problem.cluster
    return sum(part.devices * part.memory_bytes for part in cluster.kinds)
