"""A sweep's lessons rest only on trials that ran the whole job, in the framework being tuned."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.schema.lesson import Lesson
from autotune.schema.result import SweepResult
from autotune.search.candidates import Candidates
from autotune.search.lessons import lessons_of
from autotune.search.observations import Observation


def sweep_lessons(
    result: SweepResult, candidates: Candidates, observations: Sequence[Observation]
) -> tuple[Lesson, ...]:
    """Return what the sweep's trials, which the sampler has as `observations`, say of the prior.

    A slice's or a stand-in's figures are in part the prior's own, and an emulated format's speed
    is not the device's. An error in a plug-in's cost is not the cluster's. So those trials are
    left out.
    """
    if result.request.stand_in:
        return ()
    seen_by_row = {seen.row: seen for seen in observations if not seen.probe}
    measured = []
    for trial in result.trials:
        is_emulated = result.problem_of(trial).emulates(trial.recipe)
        if not trial.outcome.is_full or is_emulated or trial.recipe.technique:
            continue
        rows = candidates.rows_with(trial.model, trial.recipe.values)
        seen = seen_by_row.get(int(rows[0])) if len(rows) else None
        if seen and trial.outcome.figures:
            # The result's figure pools the recipe's repeats, which the sampler has not seen.
            seen = replace(seen, speed=trial.outcome.figures.tokens_per_s_per_device)
        if seen:
            measured.append(seen)
    if not any(seen.speed for seen in measured):
        return ()
    return lessons_of(result.problem, candidates.surrogate, measured)
