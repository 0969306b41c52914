"""Before a lossy choice gets a trial, the quality gate trains it beside fp32 on one device."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from autotune.frameworks.native.limits import untrainable
from autotune.frameworks.vocabulary import choice_in_words
from autotune.schema.gate import Curve, GateResult
from autotune.schema.lossy_choices import choice_of, needs_the_gate
from autotune.schema.model import Model
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.run import Run
from autotune.schema.trial import Trial
from autotune.tuning.gate_runs import gate_runs, predicted_run_s
from autotune.tuning.runners.deadlines import DEADLINE_PER_PREDICTED_S

DEADLINE_BASE_S = 600  # enough to compile an 8-bit optimizer's step


class GateWorkers(Protocol):
    """This is the part of a started runner, or of Ray's pool, that the gate uses."""

    def side_by_side(self, runs: Sequence[Run], entry: str, timeout_s: float) -> list[Outcome]:
        """Return the outcome of each one-device run in the trainer `entry`."""


class Gate:
    """The gate judges each lossy choice of a sweep once, for all recipes that share it."""

    def __init__(self, request: Request, trials: Sequence[Trial], observer: Observer) -> None:
        """`trials` are the sweep's stored trials, whose verdicts still hold."""
        self._request = request
        self._observer = observer
        self._results = {
            self._key(trial.model, trial.recipe): trial.gate for trial in trials if trial.gate
        }
        self._outcomes: dict[Run, Outcome] = {}  # kept so that all choices share the reference
        self._uncounted_device_s = 0.0

    def result_for(self, model: Model, recipe: Recipe) -> GateResult | None:
        """Return what the gate found of the recipe's lossy choice, if it has judged it."""
        return self._results.get(self._key(model, recipe))

    def _key(self, model: Model, recipe: Recipe) -> tuple[Model, Recipe]:
        return model, choice_of(recipe, self._request.problem)

    def is_due(self, model: Model, recipe: Recipe) -> bool:
        """Return whether the gate must run before this recipe has a trial."""
        if not (self._request.gate.steps and self._request.trainer.capabilities.runs_quality_gate):
            return False
        if untrainable(self._request.problem_of(model)):  # the gate trains in the built-in trainer
            return False
        return (
            needs_the_gate(recipe, self._request.problem) and self.result_for(model, recipe) is None
        )

    def add_device_time(self, outcome: Outcome) -> Outcome:
        """Return the outcome with the device-seconds of the gate that no outcome has counted."""
        device_s = (outcome.device_s or 0) + self._uncounted_device_s
        self._uncounted_device_s = 0
        return replace(outcome, device_s=device_s)

    def expected_s(self, model: Model, recipe: Recipe) -> float:
        """Return the predicted seconds of the runs that are still needed to judge the recipe."""
        runs = [run for run in gate_runs(self._request, model, recipe) if run not in self._outcomes]
        at_once = min(max(1, len(runs)), self._request.problem.cluster.devices)
        return sum(map(predicted_run_s, runs)) / at_once

    def run(
        self, model: Model, recipe: Recipe, workers: GateWorkers, limit_s: float = math.inf
    ) -> Outcome | None:
        """Judge the recipe's lossy choice. If that fails, return the outcome for its trial."""
        label = choice_in_words(self._request.problem, choice_of(recipe, self._request.problem))
        runs = gate_runs(self._request, model, recipe)
        self._train_missing(runs, label, workers, limit_s)
        lossy, *references = (self._outcomes[run] for run in runs)
        failure = _failure(label, lossy, references)
        if failure:
            # Only the runs that went well are kept for the next choice.
            self._outcomes = {
                run: outcome for run, outcome in self._outcomes.items() if outcome.status == "ok"
            }
            return failure
        trained = runs[0].problem
        result = GateResult(
            settings=self._request.gate,
            stand_in=None if trained.model == model else trained.model,
            tokens_per_step=trained.job.tokens_per_step,
            losses=_loss_curve(lossy),
            reference_losses=tuple(map(_loss_curve, references)),
            probes=lossy.probes,
            divergence=lossy.message,
            by_loss_alone=bool(runs[0].recipe.technique)
            and lossy.status == "ok"
            and not lossy.probes,
        )
        self._results[self._key(model, recipe)] = result
        verdict = "passed" if result.verdict == "passed" else "is rejected"
        basis = ", by the loss alone" if result.by_loss_alone else ""
        self._observer.status(f"Quality gate: {label} {verdict}{basis}.")
        return None

    def _train_missing(
        self, runs: Sequence[Run], label: str, workers: GateWorkers, limit_s: float
    ) -> None:
        """Train those of the runs that have no outcome yet."""
        settings = self._request.gate
        due = [run for run in runs if run not in self._outcomes]
        if not due:
            return
        self._observer.status(
            f"Quality gate: {label} against fp32, "
            f"for {settings.steps} steps of {runs[0].problem.model.name}."
        )
        timeout_s = DEADLINE_BASE_S + DEADLINE_PER_PREDICTED_S * sum(map(predicted_run_s, due))
        outcomes = workers.side_by_side(due, settings.entry, min(limit_s, timeout_s))
        self._outcomes.update(zip(due, outcomes, strict=True))
        self._uncounted_device_s += sum(outcome.device_s or 0 for outcome in outcomes)


def _failure(label: str, lossy: Outcome, references: Sequence[Outcome]) -> Outcome | None:
    """Return the outcome for the choice's trial if one of the gate's runs broke, or else None."""
    for reference in references:
        if reference.status != "ok":
            return _unjudged(label, "the fp32 reference", reference)
    if lossy.status not in ("ok", "rejected"):  # a run that diverged is a verdict
        return _unjudged(label, "its own run", lossy)
    return None


def _unjudged(label: str, which_run: str, broken: Outcome) -> Outcome:
    start = f"The quality gate could not judge {label}: {which_run}"
    if broken.status == "timeout":
        message = f"{start} took too long. Lower gate.steps or gate.run_time_s."
        return Outcome(status="timeout", message=message)
    message = f"{start} ended as {broken.status}. {broken.message}"
    return Outcome(status="failed", message=message, traceback=broken.traceback)


def _loss_curve(outcome: Outcome) -> Curve:
    return tuple(step.loss for step in outcome.steps if step.loss is not None)
