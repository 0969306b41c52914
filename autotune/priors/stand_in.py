"""The built-in trainer's figures, carried over to the framework that it stands in for."""

from dataclasses import replace

from autotune.priors.predict import predict
from autotune.schema.framework import Framework
from autotune.schema.outcome import Outcome
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe


def carried_over(
    outcome: Outcome, problem: Problem, recipe: Recipe, stand_in: Framework
) -> Outcome:
    """Each is scaled by the prior's ratio of the two frameworks. One that is predicted is the framework's already."""
    if outcome.status == "oom" and not outcome.of_host and outcome.needed_evidence != "predicted":
        return replace(
            outcome,
            needed_evidence="projected",
            message=f"In the built-in trainer: {outcome.message}",
        )
    if (figures := outcome.figures) is None:
        return outcome
    theirs, ours = (
        predict(each, [recipe])[recipe] for each in (problem, replace(problem, framework=stand_in))
    )
    if figures.time_evidence != "predicted":
        slower = theirs.step_time_s / ours.step_time_s
        figures = replace(
            figures,
            step_time_s=figures.step_time_s * slower,
            step_time_spread_s=figures.step_time_spread_s and figures.step_time_spread_s * slower,
            tokens_per_s_per_device=figures.tokens_per_s_per_device / slower,
            mfu=figures.mfu / slower,
            time_evidence="projected",
        )
    if figures.memory_evidence != "predicted":
        peak_bytes = round(figures.peak_bytes * theirs.peak_bytes / ours.peak_bytes)
        figures = replace(figures, peak_bytes=peak_bytes, memory_evidence="projected")
    return replace(outcome, figures=figures)
