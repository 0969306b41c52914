"""Name a plan's clusters, jobs and recipes on its charts."""

from collections.abc import Sequence

from autotune.display.text.predictions import fit_cell, speed_cell
from autotune.frameworks.vocabulary import recipe_in_words, settings_in_words
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.schema.units import format_bytes


def plan_name(planned: ClusterPlan, clusters: Sequence[ClusterPlan]) -> str:
    """Return what tells this plan from the others: its cluster, its compared settings, or both."""
    compared = _compared_in_words(planned)
    if compared and all(other.cluster.label == planned.cluster.label for other in clusters):
        return compared
    return ", ".join(filter(None, [planned.cluster.label, compared]))


def kind_name(planned: ClusterPlan) -> str:
    """Return the name of a plan's cluster and compared settings, without its number of devices."""
    cluster = planned.cluster
    name = f"{cluster.device} ({cluster.name})" if cluster.name else cluster.device
    return ", ".join(filter(None, [name, _compared_in_words(planned)]))


def estimate_tooltip(heading: str, estimate: Estimate) -> str:
    """Return the lines of a tooltip: the heading, then the recipe and its figures."""
    peak = format_bytes(estimate.prediction.peak_bytes)
    lines = [
        heading,
        recipe_in_words(estimate.problem, estimate.recipe),
        f"{speed_cell(estimate)} tokens/s/device, peak {peak}, {fit_cell(estimate)}",
    ]
    return "\n".join(filter(None, lines))


def _compared_in_words(planned: ClusterPlan) -> str:
    request = planned.request
    return settings_in_words(request.problem, dict(request.compared)) if request.compared else ""
