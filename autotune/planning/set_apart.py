"""A plan ranks only recipes whose speeds compare, and says how to plan any other technique.

A sweep keeps the others among its candidates, since each is to have a trial.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from autotune.inputs.config.largest import OpenRequest, Settings
from autotune.planning.estimate import Estimate
from autotune.planning.ranker import Ranker
from autotune.planning.ranking import Ranking
from autotune.schema.comparable import speed_groups, why_set_apart
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice
from autotune.schema.request import Request
from autotune.schema.units import format_bytes


def with_comparable_techniques(request: Request) -> Request:
    """Return the request without the techniques that compare with none of its others."""
    notes = left_out_techniques(request)
    if not notes:
        return request
    ranked, *_ = speed_groups(request.problem, request.axes["technique"] or ())
    axes = request.axes | {"technique": ranked}
    if isinstance(request, OpenRequest):  # It is assembled anew, with its notes, for each size.
        return replace(request, axes=axes, with_settings=partial(_narrowed, request.with_settings))
    return replace(request, axes=axes, notes=(*request.notes, *notes))


def _narrowed(with_settings: Callable[[Settings], Request], settings: Settings) -> Request:
    return with_comparable_techniques(with_settings(settings))


def left_out_techniques(request: Request) -> list[str]:
    """Return a note on each technique that a plan of this request leaves out."""
    problem = request.problem
    _, *others = speed_groups(problem, request.axes["technique"] or ())
    return [
        f"Left out for {problem.cluster.device}: {name} {why_set_apart(problem, name)}. "
        f"Plan it alone, with recipe.technique={name}."
        for [name] in others
    ]


def least_peaks(request: Request, techniques: tuple[Choice, ...] | None) -> Iterator[str]:
    """Yield a note on the memory of each of these techniques that a plan leaves out.

    Memory compares whatever the speed, and may be all that the technique is for.
    """
    problem = request.problem
    _, *others = speed_groups(problem, techniques or ())
    for group in others:
        axes = request.axes | {"technique": group}
        try:
            ranking = Ranker.for_plan(request).rank(problem, axes, request.search.likely_to_fit)
        except BadInput as error:
            yield f"Alone, {group[0]} has no legal recipe. {error}"
            continue
        least = Estimate.of(ranking, int(ranking.estimates.reserved_bytes.argmin()))
        yield (
            f"Alone, {group[0]} is predicted to peak as low as "
            f"{format_bytes(least.prediction.peak_bytes)} on {problem.cluster.label}, "
            f"with {least.name}: {least.fit}."
        )


def rank_each_speed_group(request: Request, problem: Problem, ranker: Ranker) -> Ranking:
    """Return the legal recipes. Each group of techniques is narrowed and refined by itself."""
    likely = request.search.likely_to_fit
    ranked, *others = speed_groups(problem, request.axes["technique"] or ())
    if not others:
        return ranker.rank(problem, request.axes, likely)
    ranking = ranker.rank(problem, request.axes | {"technique": ranked}, likely)
    for group in others:
        try:
            ranking = ranking.joined(
                [ranker.rank(problem, request.axes | {"technique": group}, likely)]
            )
        except BadInput as error:
            ranking = replace(ranking, notes=(*ranking.notes, f"Left out: {error}"))
    return ranking
