"""When nothing fits: why, and what would, each with what it costs in speed."""

from collections.abc import Iterator

import numpy as np

from autotune.frameworks.legality import broken_limit
from autotune.frameworks.targets import why_not_exported
from autotune.planning.estimate import Estimate
from autotune.planning.ranking import rank
from autotune.planning.suggestions import HOST_HEADROOM, Suggestions
from autotune.priors.account import account_of
from autotune.schema.request import Request
from autotune.schema.units import format_bytes, rounded


def explain_nothing_fits(request: Request, *, for_trials: bool = False) -> str:
    if request.search.history:
        likely = request.search.likely_to_fit
        ranking = rank(
            request.problem,
            request.axes,
            likely,
            for_trials=for_trials,
            own_command=request.trainer.is_command,
        )
        if len(ranking.fastest_first(likely)):
            return (
                f"Nothing fits in {format_bytes(request.problem.cluster.memory_bytes)} a device, by the peaks and OOMs "
                "in search.history. By the prior alone something would: leave search.history out to see what."
            )
    return "\n".join(_lines(request, for_trials))


def _lines(request: Request, for_trials: bool) -> Iterator[str]:
    problem, cluster, ways_out = (
        request.problem,
        request.problem.cluster,
        Suggestions(request, for_trials),
    )
    ranking = rank(
        problem,
        ways_out.lean_axes,
        np.inf,
        for_trials=for_trials,
        own_command=request.trainer.is_command,
    )
    estimates = ranking.estimates
    # Recipes that overflow the host come last, since no device memory would help them.
    overflows = HOST_HEADROOM * estimates.host_bytes > (cluster.host_capacity_bytes or np.inf)
    overflows |= HOST_HEADROOM * estimates.disk_bytes > (cluster.disk_bytes or 0)
    row = int(np.lexsort((estimates.fullness, overflows))[0])
    leanest, account = Estimate.of(ranking, row), account_of(problem, ranking.recipes[row])
    parts = sorted(account.fullest.memory_bytes.items(), key=lambda part: -part[1])[:4]
    context = f", of which the runtime takes {format_bytes(account.context_bytes)}" * bool(
        account.context_bytes
    )
    which = (
        "that the host has room for"
        if overflows[np.argmin(estimates.fullness)] > overflows[row]
        else "asked for"
    )
    yield (
        f"Nothing fits in {format_bytes(cluster.memory_bytes)} a device{context}. The lowest-memory recipe {which}, "
        f"{leanest.label}, is predicted to peak at {format_bytes(leanest.prediction.peak_bytes)}: "
        f"{', '.join(f'{name} {format_bytes(size)}' for name, size in parts if size)}."
    )
    if len(on_device := np.flatnonzero((estimates.fullness < 1) & overflows)):
        frugal = Estimate.of(ranking, int(on_device[np.argmin(estimates.host_bytes[on_device])]))
        yield f"{frugal.label} would fit the device, but offloads {_offloads(frugal)}."
    elif overflows[row]:
        yield f"It also offloads {_offloads(leanest)}."
    if remedies := [*([] if overflows[row] else [ways_out.more_memory(leanest)]), *ways_out.all()]:
        speed = (ways_out.with_no_limit() or leanest).prediction.tokens_per_s_per_device
        yield f"What would help, and its predicted speed against {rounded(speed)} tokens/s/device with no limit:"
        for remedy, estimate in remedies:
            its_speed = estimate.prediction.tokens_per_s_per_device
            yield f"  {remedy}: {rounded(its_speed)} ({its_speed / speed - 1:+.0%})"
    if reason := broken_limit(problem, leanest.recipe) or why_not_exported(request, leanest.recipe):
        yield f"Even if it fitted, what you asked for would have no export. {reason}"
    yield f"To {'run' if for_trials else 'rank'} recipes despite the prediction, add search.min_fit_probability=0."


def _offloads(estimate: Estimate) -> str:
    cluster = estimate.problem.cluster
    tiers = {
        "memory": (estimate.host_bytes, cluster.host_capacity_bytes),
        "disk": (estimate.disk_bytes, cluster.disk_bytes),
    }
    return " and ".join(
        f"{format_bytes(need)} to a node's {name}" + (f" of {format_bytes(room)}" if room else "")
        for name, (need, room) in tiers.items()
        if need
    )
