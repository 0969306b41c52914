"""Choose one of a plan's jobs or clusters, by its speed and its chance to fit."""

from collections.abc import Sequence

from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.data_summary import max_length_of
from autotune.schema.dataset import MOST_CUT_SHARE

# The cost model cannot be sure of a smaller lead, so it is no reason to risk the model's quality.
NOT_WORTH_QUALITY = 0.1
STEPS_FROM_FULL_TUNING = {"none": 0, "lora": 1, "dora": 1, "qlora": 2}


def cut_share(entry: ClusterPlan) -> float:
    """Return the share of the examples of `job.dataset` that the entry's length cuts, or 0."""
    dataset, job = entry.request.dataset, entry.request.problem.job
    return dataset.cut_at(max_length_of(job)).examples_cut_share if dataset else 0


def fastest_safe(entries: Sequence[ClusterPlan]) -> ClusterPlan:
    """Return the fastest entry that fits safely, or else the fastest that has a recipe.

    A length that is faster because it cuts the dataset's examples does not count.
    """
    answered = [entry for entry in entries if entry.ranked]
    safe = [entry for entry in answered if entry.fits_safely] or answered
    most_cut = max(MOST_CUT_SHARE, min(map(cut_share, safe)))
    whole = [entry for entry in safe if cut_share(entry) <= most_cut]
    return max(whole, key=lambda entry: entry.ranked[0].tokens_per_s)


def job_to_take(entries: Sequence[ClusterPlan]) -> ClusterPlan:
    """Return the fastest safe entry, or one about as fast that differs only by a fuller adapter."""
    fastest = fastest_safe(entries)
    least_speed = (1 - NOT_WORTH_QUALITY) * fastest.ranked[0].tokens_per_s
    candidates = [fastest]
    for entry in entries:
        differences = {key for key, _ in entry.compared.items() - fastest.compared.items()}
        is_alike = differences == {"job.adapter"} and entry.cluster == fastest.cluster
        if is_alike and entry.fits_safely and entry.ranked[0].tokens_per_s >= least_speed:
            candidates.append(entry)
    return min(candidates, key=_fullest_then_fastest)


def _fullest_then_fastest(entry: ClusterPlan) -> tuple[int, float]:
    return STEPS_FROM_FULL_TUNING[entry.request.problem.job.adapter], -entry.ranked[0].tokens_per_s
