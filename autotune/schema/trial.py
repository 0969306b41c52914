"""A trial is one recipe that a sweep ran, with its prediction and its outcome."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from autotune.schema.gate import GateResult
from autotune.schema.model import Model
from autotune.schema.outcome import Fidelity, Figures, Outcome
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.technique_passes import model_flops_per_token


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A trial is recorded once it has ended, whatever its status."""

    number: int
    model: Model
    recipe: Recipe
    prediction: Prediction
    """What was expected of it, from the prior and from all that had been measured by then."""
    outcome: Outcome
    started_at_s: float
    """When it started, in Unix time."""
    finished_at_s: float
    gate: GateResult | None = None
    """What the quality gate found of the recipe's lossy choices, if it has any."""
    timeout_s: float | None = None
    """The value that `trainer.timeout_s` had when the trial ran."""

    @property
    def is_rejected(self) -> bool:
        """Return whether the quality gate rejected its lossy choices, so that it cannot win."""
        return bool(self.gate and self.gate.faults)

    @property
    def subject(self) -> tuple[Model, Recipe, Fidelity]:
        """Return what the trial ran. A later trial of the same subject is a retry."""
        return self.model, self.recipe, self.outcome.trainer


def figures_of(trial: Trial) -> Figures:
    """Return the figures of a trial whose status is `ok` or `pruned`."""
    assert trial.outcome.figures is not None, "only for trials that are ok or pruned"
    return trial.outcome.figures


def latest_attempts(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials without those that a retry has replaced."""
    in_order = sorted(trials, key=lambda trial: trial.number)
    latest_number = {trial.subject: trial.number for trial in in_order}
    return [trial for trial in trials if trial.number == latest_number[trial.subject]]


def current_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials without the proxies of recipes that have also had a full trial."""
    in_full = {(trial.model, trial.recipe) for trial in trials if trial.outcome.is_full}
    return [
        trial
        for trial in trials
        if trial.outcome.is_full or (trial.model, trial.recipe) not in in_full
    ]


def with_the_same_peak_flops(
    outcome: Outcome,
    problem: Problem,
    recipe: Recipe,
    earlier: Sequence[Trial],
    problem_of: Callable[[Model], Problem] | None = None,
) -> Outcome:
    """Return the outcome with its MFU as a share of the peak that the sweep measured first.

    Each new worker measures the device's peak again, so MFUs would not compare otherwise.
    """
    if outcome.figures is None:
        return outcome
    precision = problem.multiplies_in(recipe)
    for trial in earlier:
        first = trial.outcome.figures
        if first is None or problem.multiplies_in(trial.recipe) != precision:
            continue
        if problem_of:
            first_problem = problem_of(trial.model)
        else:
            first_problem = replace(problem, model=trial.model)
        first_flops = _flops_per_step(first_problem, trial.recipe)
        flops_ratio = _flops_per_step(problem, recipe) / first_flops
        mfu = first.mfu * flops_ratio * first.time_per_batch_s / outcome.figures.time_per_batch_s
        return replace(outcome, figures=replace(outcome.figures, mfu=mfu))
    return outcome


def _flops_per_step(problem: Problem, recipe: Recipe) -> float:
    return model_flops_per_token(problem, recipe) * problem.job.tokens_per_step
