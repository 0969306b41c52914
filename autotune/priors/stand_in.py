"""The built-in trainer's figures, carried over to the framework that it stands in for."""

from dataclasses import replace

from autotune.priors.predict import predict
from autotune.schema.framework import Framework
from autotune.schema.outcome import Figures, Outcome
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe


def carried_over(
    outcome: Outcome, problem: Problem, recipe: Recipe, stand_in: Framework
) -> Outcome:
    """Return the outcome with each figure scaled by the prior's ratio of the two frameworks.

    A figure that was only predicted is the framework's already, and stays as it is.
    """
    if outcome.status == "oom" and not outcome.of_host and outcome.needed_evidence != "predicted":
        message = f"In the built-in trainer: {outcome.message}"
        return replace(outcome, needed_evidence="projected", message=message)
    figures = outcome.figures
    if figures is None:
        return outcome
    theirs = predict(problem, [recipe])[recipe]
    ours = predict(replace(problem, framework=stand_in), [recipe])[recipe]
    if figures.time_evidence != "predicted":
        figures = _slowed(figures, theirs.step_time_s / ours.step_time_s)
    if figures.memory_evidence != "predicted":
        peak_bytes = round(figures.peak_bytes * theirs.peak_bytes / ours.peak_bytes)
        figures = replace(figures, peak_bytes=peak_bytes, memory_evidence="projected")
    return replace(outcome, figures=figures)


def _slowed(figures: Figures, factor: float) -> Figures:
    spread_s = figures.step_time_spread_s
    return replace(
        figures,
        step_time_s=figures.step_time_s * factor,
        step_time_spread_s=None if spread_s is None else spread_s * factor,
        tokens_per_s_per_device=figures.tokens_per_s_per_device / factor,
        mfu=figures.mfu / factor,
        time_evidence="projected",
    )
