"""A plan ranks only recipes whose speeds compare, and says how to plan any other technique.

A sweep keeps the others among its candidates, since each is to have a trial.
"""

from dataclasses import replace

from autotune.planning.ranker import Ranker
from autotune.planning.ranking import Ranking
from autotune.schema.comparable import speed_groups, why_set_apart
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.request import Request


def with_comparable_techniques(request: Request) -> Request:
    """Return the request without the techniques that compare with none of its others."""
    notes = left_out_techniques(request)
    if not notes:
        return request
    ranked, *_ = speed_groups(request.problem, request.axes["technique"] or ())
    axes = request.axes | {"technique": ranked}
    return replace(request, axes=axes, notes=(*request.notes, *notes))


def left_out_techniques(request: Request) -> list[str]:
    """Return a note on each technique that a plan of this request leaves out."""
    problem = request.problem
    _, *others = speed_groups(problem, request.axes["technique"] or ())
    return [
        f"Left out for {problem.cluster.device}: {name} {why_set_apart(problem, name)}. "
        f"Plan it alone, with recipe.technique={name}."
        for [name] in others
    ]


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
