"""Name each row of a comparison by what tells it from the others."""

from autotune.inputs.config.comparisons import typed_settings
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.plan import Plan


def row_name(plan: Plan, entry: ClusterPlan) -> str:
    """Return a short name, such as "adapter=qlora on 8 x h100" or "memory=40GiB (hypothetical)".

    `plan.entry_of(estimate)` gives the entry of one of the plan's answers.
    """
    if not entry.compared:
        return entry.cluster.label
    name = " ".join(word.partition(".")[2] for word in typed_settings(entry.compared))
    if entry.is_hypothetical:
        name += " (hypothetical)"
    if has_several_clusters(plan) and not entry.is_refused:
        name += f" on {entry.cluster.label}"
    return name


def has_several_clusters(plan: Plan) -> bool:
    """Return whether the plan's clusters differ in more than the figures that it lists."""
    return len({entry.cluster.label for entry in plan.clusters if not entry.is_refused}) > 1
