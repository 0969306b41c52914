"""Find how a job's throughput grows with the number of devices."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.planning.history import estimator_for
from autotune.planning.ranker import Ranker
from autotune.schema.errors import BadInput
from autotune.schema.request import Request

# The other counts, as multiples of the planned one. The most useful comes first.
NEIGHBOURS = (2, 0.5, 4, 0.25)
# The effort is counted in recipes, so that the chart does not depend on the machine.
EFFORT_OF_A_PLAN = 10_000
MOST_EFFORT = 50_000


def scaling_series(clusters: Sequence[ClusterPlan]) -> list[list[ClusterPlan]]:
    """Return the plans that differ only in their number of devices, in groups, the fewest first.

    The fastest group is first. There is none unless some group has two counts.
    """
    groups: dict[tuple[object, ...], list[ClusterPlan]] = {}
    for planned in sorted(clusters, key=lambda planned: planned.cluster.devices):
        cluster = planned.cluster
        if planned.ranked and not cluster.pools:
            # With `max`, each count has a job of its own, and so is in a group of its own.
            job = planned.request.problem.job
            kind = (
                cluster.device,
                cluster.name,
                planned.request.compared,
                job.seq_len,
                job.global_batch,
            )
            groups.setdefault(kind, []).append(planned)
    for group in groups.values():
        if group[0].cluster.devices < group[-1].cluster.devices:
            return sorted(groups.values(), key=lambda group: -group[-1].ranked[0].tokens_per_s)
    return []


def with_neighbours(planned: ClusterPlan) -> list[ClusterPlan]:
    """Return the plan, and as many plans of its job on other counts as take about a second.

    A count on which nothing fits, or nothing is legal, has a plan with no recipe.
    """
    cluster = planned.cluster
    if cluster.pools or cluster.platform == "cpu":
        return [planned]
    counts = [int(factor * cluster.devices) for factor in NEIGHBOURS]
    node = cluster.devices_per_node
    counts = [count for count in counts if 0 < count <= node or (count and count % node == 0)]
    affordable = MOST_EFFORT // (EFFORT_OF_A_PLAN + planned.recipes_scored)
    others = [_plan_on(planned.request, count) for count in counts[:affordable]]
    return sorted([planned, *others], key=lambda other: other.cluster.devices)


def scaling_efficiency(estimate: Estimate, fewest: Estimate) -> float:
    """Return the throughput as a share of what linear scaling from the `fewest` devices gives."""
    return estimate.prediction.tokens_per_s_per_device / fewest.prediction.tokens_per_s_per_device


def _plan_on(request: Request, devices: int) -> ClusterPlan:
    """Return only the recommended recipe, since a plan's advice takes as long again."""
    problem = replace(request.problem, cluster=replace(request.problem.cluster, devices=devices))
    # A log in the history is of the planned cluster, so it is read for that one.
    estimator = estimator_for(request, lambda note: None)
    request = replace(request, problem=problem)
    likely = request.search.likely_to_fit
    try:
        ranking = Ranker.for_plan(request).rank(problem, request.axes, likely, estimator)
    except BadInput:
        return ClusterPlan(request=request, problem="no recipe is legal for this batch and layout")
    rows = ranking.fastest_first(ranking.probability_to_recommend(request.search))
    if not len(rows):
        return ClusterPlan(request=request, problem="nothing fits")
    return ClusterPlan(request=request, ranked=[Estimate.of(ranking, rows[0])])
