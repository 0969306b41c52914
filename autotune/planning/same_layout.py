"""Find how far a plan's context could grow if its devices stay divided as they are.

This is `job.seq_len=max` on a small part of the recipes, and so takes a small part of its time.
"""

from dataclasses import fields, replace

from autotune.inputs.config.largest import OpenRequest, Settings
from autotune.inputs.config.maximum import SEQ_LEN_KEY
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.ranking import PARALLEL_SIZES
from autotune.planning.reach import reach_of
from autotune.planning.size_steps import Step, steps_up_to
from autotune.planning.sizer import Sizer
from autotune.schema.recipe import Axes
from autotune.schema.request import Request


def steps_in_the_same_layout(entry: ClusterPlan) -> list[Step]:
    """Return each technique that the plan searches, added in turn to its best recipe's layout."""
    best = entry.ranked[0]
    if best.recipe.pp > 1:  # Solving its stages at each length would take twice the plan's time.
        return []
    layout: Axes = {name: (getattr(best.recipe, name),) for name in PARALLEL_SIZES}
    # With search.min_fit_probability=0, every length would count as fitting.
    risk = entry.request.search.min_fit_probability or None
    search = replace(entry.request.search, min_fit_probability=risk)
    request = replace(entry.request, axes=entry.request.axes | layout, search=search)

    def with_settings(settings: Settings) -> Request:
        seq_len = settings.get(SEQ_LEN_KEY, best.problem.job.seq_len)
        return replace(request, problem=best.problem.at_length(seq_len))

    values = {part.name: getattr(request, part.name) for part in fields(Request)}
    sizer = Sizer(
        OpenRequest(**values, key=SEQ_LEN_KEY, with_settings=with_settings, has_own_batch=True)
    )
    reach = reach_of(sizer, {}, exact=True)
    return steps_up_to(sizer, reach) if reach else []
