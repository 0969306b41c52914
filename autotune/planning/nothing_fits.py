"""Say why nothing fits, what would, and what each suggestion costs in speed."""

from collections.abc import Iterator

import numpy as np

from autotune.frameworks.legality import broken_limit, why_not_exported
from autotune.frameworks.vocabulary import advice_in_words
from autotune.planning.estimate import Estimate
from autotune.planning.ranker import Ranker
from autotune.planning.ranking import Ranking
from autotune.planning.set_apart import with_comparable_techniques
from autotune.planning.suggestions import HOST_HEADROOM, Suggester
from autotune.priors.account import account_of
from autotune.priors.columns import Column
from autotune.schema.request import Request
from autotune.schema.units import format_bytes, rounded

MOST_PARTS_NAMED = 4


def explain_nothing_fits(request: Request, ranker: Ranker) -> str:
    """Return the message of the NothingFits error for this request."""
    request = with_comparable_techniques(request)
    if request.search.history and _fits_by_the_prior(request, ranker):
        capacity = request.problem.cluster.memory_in_words
        return (
            f"Nothing fits in {capacity} a device, by the peaks and OOMs in search.history. "
            "By the prior alone something would: leave search.history out to see what."
        )
    return "\n".join(_lines(request, ranker))


def _fits_by_the_prior(request: Request, ranker: Ranker) -> bool:
    likely = request.search.likely_to_fit
    return ranker.rank(request.problem, request.axes, likely).best(likely) is not None


def _lines(request: Request, ranker: Ranker) -> Iterator[str]:
    suggester = Suggester(request, ranker)
    # No recipe is infinitely likely to fit, so every last resort is ranked too.
    ranking = ranker.rank(request.problem, suggester.low_memory_axes, np.inf)
    estimates = ranking.estimates

    # Recipes that overflow the host come last, since no device memory would help them.
    overflows_host = _overflows_host(ranking)
    row = int(np.lexsort((estimates.memory_use, overflows_host))[0])
    smallest = Estimate.of(ranking, row)
    host_rules_out_smaller = (
        overflows_host[np.argmin(estimates.memory_use)] and not overflows_host[row]
    )
    if smallest.recipe.technique and overflows_host[row] and estimates.memory_use[row] < 1:
        peak = format_bytes(smallest.prediction.peak_bytes)
        yield f"Nothing fits in the host. A device's peak could be as low as {peak}."
    else:
        yield _headline(
            smallest, "that the host has room for" if host_rules_out_smaller else "asked for"
        )

    fit_device_only = np.flatnonzero((estimates.memory_use < 1) & overflows_host)
    if len(fit_device_only):
        least_row = fit_device_only[np.argmin(estimates.host_bytes[fit_device_only])]
        offloading = Estimate.of(ranking, int(least_row))
        yield f"{offloading.name} would fit the device, but offloads {_offloads(offloading)}."
    elif overflows_host[row]:
        yield f"It also offloads {_offloads(smallest)}."

    yield from _suggestion_lines(suggester, smallest, more_memory_helps=not overflows_host[row])
    recipe = smallest.recipe
    if reason := broken_limit(request.problem, recipe) or why_not_exported(request, recipe):
        yield f"Even if it fitted, what you asked for would have no export. {reason}"
    verb = "run" if ranker.for_trials else "rank"
    yield f"To {verb} recipes despite the prediction, add search.min_fit_probability=0."


def _overflows_host(ranking: Ranking) -> Column:
    """Return whether each recipe offloads more than a node's memory or disk safely holds."""
    cluster, estimates = ranking.problem.cluster, ranking.estimates
    memory_is_full = HOST_HEADROOM * estimates.host_bytes > (cluster.host_capacity_bytes or np.inf)
    disk_is_full = HOST_HEADROOM * estimates.disk_bytes > (cluster.disk_bytes or 0)
    return memory_is_full | disk_is_full


def _headline(smallest: Estimate, which: str) -> str:
    account = account_of(smallest.problem, smallest.recipe)
    stage, peak_bytes = account.fullest, smallest.prediction.peak_bytes
    device = "a device"
    if smallest.problem.cluster.pools:  # The highest peak may be on a device that can hold it.
        stage = max(account.stages, key=lambda stage: stage.peak_bytes / stage.limit_bytes)
        device, peak_bytes = f"a device of {stage.device}", round(stage.peak_bytes)
    capacity = f"{format_bytes(stage.limit_bytes)} {device}"
    if stage.context_bytes:
        capacity += f", of which the runtime takes {format_bytes(stage.context_bytes)}"
    largest_first = sorted(stage.memory_bytes.items(), key=lambda part: -part[1])
    parts = [
        f"{name} {format_bytes(size_bytes)}"
        for name, size_bytes in largest_first[:MOST_PARTS_NAMED]
        if size_bytes
    ]
    return (
        f"Nothing fits in {capacity}. The lowest-memory recipe {which}, {smallest.name}, is "
        f"predicted to peak at {format_bytes(peak_bytes)}: {', '.join(parts)}."
    )


def _suggestion_lines(
    suggester: Suggester, smallest: Estimate, *, more_memory_helps: bool
) -> Iterator[str]:
    suggestions = [suggester.more_memory(smallest)] if more_memory_helps else []
    suggestions += suggester.other_changes()
    if not suggestions:
        return
    unlimited = suggester.with_no_limit() or smallest
    full_speed = unlimited.prediction.tokens_per_s_per_device
    yield (
        "What would help, and its predicted speed against "
        f"{rounded(full_speed)} tokens/s/device with no limit:"
    )
    for overrides, remark, estimate in suggestions:
        speed = estimate.prediction.tokens_per_s_per_device
        advice = advice_in_words(estimate.problem, overrides, estimate.recipe)
        yield f"  {advice}, {remark}: {rounded(speed)} ({speed / full_speed - 1:+.0%})"


def _offloads(estimate: Estimate) -> str:
    """Return what a recipe offloads in words, such as "90 GiB to a node's memory of 64 GiB"."""
    cluster = estimate.problem.cluster
    parts = []
    for name, needed_bytes, capacity_bytes in (
        ("memory", estimate.host_bytes, cluster.host_capacity_bytes),
        ("disk", estimate.disk_bytes, cluster.disk_bytes),
    ):
        if needed_bytes:
            capacity = f" of {format_bytes(capacity_bytes)}" if capacity_bytes else ""
            parts.append(f"{format_bytes(needed_bytes)} to a node's {name}{capacity}")
    return " and ".join(parts)
