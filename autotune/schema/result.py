"""A sweep's result holds its trials and the verdict on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from autotune.schema.comparable import rivals
from autotune.schema.lesson import Lesson
from autotune.schema.model import Model
from autotune.schema.outcome import Fidelity, Outcome
from autotune.schema.outcome_json import entry_json
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, Recipe
from autotune.schema.request import Request
from autotune.schema.tabular import Tabular
from autotune.schema.trial import Trial, current_trials
from autotune.schema.trial import figures_of as figures_of
from autotune.schema.tuned import TunedCommand
from autotune.schema.units import GIB

StopReason = Literal[
    "trials", "time", "gpu_hours", "converged", "exhausted", "failing", "interrupted", "error"
]
Place = Literal["winner", "tie", "unconfirmed", "dropped"]

CONFIDENCE = 0.9
"""The confidence level of the interval around a measured speed or speedup."""
PROBE_KEYS = (
    *("number", "model", "recipe", "trainer", "status", "message"),
    *("peak_gib", "needed_gib", "memory_evidence", "device_s"),
)


@dataclass(frozen=True, kw_only=True)
class Repeat:
    """A repeat is one confirmation run of a finalist."""

    number: int
    """The number of the trial that it repeats."""
    finalists: tuple[int, ...]
    """The numbers of the trials whose repeats were interleaved with it."""
    outcome: Outcome
    pools_all_rounds: bool = False
    """Whether the verdict is to pool every round. Earlier releases used only the last series."""


@dataclass(frozen=True, kw_only=True)
class Standing:
    """A standing is what all the runs of one trial's recipe add up to."""

    trial: Trial
    """The trial with its one set of figures: pooled if it ran again, and else its single run's."""
    first_run: Outcome
    """The trial's own run, as it was before any pooling."""
    repeats: tuple[float, ...] = ()
    """The speed of each repeat that was pooled, in tokens/s/device."""
    interval: tuple[float, float] | None = None
    """The confidence interval of its speed in tokens/s/device, or None for a single run."""
    ratio_interval: tuple[float, float] | None = None
    """The confidence interval of its speed over the winner's, if the winner ran again."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The verdict names a sweep's winner, and says how it compares with the other trials."""

    best: Standing
    baseline: Standing | None
    keep_yours: bool
    """Whether the advice is to keep the user's own recipe."""
    finalists: tuple[Standing, ...]
    """The trials that were chosen to run again, the fastest first."""
    fastest: Standing
    """The fastest of the finalists that are allowed to win."""
    standings: Mapping[int, Standing]
    """Every trial whose time compares with the winner's, by its number."""
    tied: tuple[int, ...]
    """The numbers of the other repeated trials that cannot be told from the fastest either."""
    unconfirmed: tuple[int, ...]
    """The numbers of the trials that may be as fast, but were not repeated beside the winner."""
    speedup_interval: tuple[float, float] | None
    front: tuple[Trial, ...]
    """The Pareto front, the fastest first, if there are several objectives."""
    dropped: tuple[int, ...]
    """The numbers of the trials that were ok at first, but not when they were run again."""

    @property
    def kind(self) -> Literal["keep_yours", "tie", "winner"]:
        """Return the verdict as the one word that the JSON gives."""
        if self.keep_yours:
            return "keep_yours"
        return "tie" if self.tied else "winner"


@dataclass(frozen=True, kw_only=True)
class SweepResult(Tabular):
    """This is all that a sweep found, and what `autotune.sweep` returns."""

    out: Path
    """The sweep's folder."""
    request: Request
    trials: tuple[Trial, ...]
    """The trials in order of number, each with its pooled figures. See `standing_of`."""
    stop_reason: StopReason
    verdict: Verdict | None
    """The verdict, or None if no trial finished."""
    repeats: tuple[Repeat, ...] = ()
    retried: tuple[Trial, ...] = ()
    """The failed trials that a resumed sweep has run again, under new numbers."""
    probes: tuple[Trial, ...] = ()
    """The memory probes, which settle whether a recipe fits. They are numbered among the trials."""
    lessons: tuple[Lesson, ...] = ()
    """What the search inferred of the cluster and the framework."""
    tuned: TunedCommand | None = None
    """The winner as the user's own command, if the sweep was given one after `--`."""
    lost_device_s: float = 0
    """The device-seconds of runs that no trial records, such as preempted and cancelled jobs."""

    def __post_init__(self) -> None:
        # The trials take their pooled figures here, so that no reader can find a second figure.
        pooled = tuple(self.standing_of(trial).trial for trial in self.trials)
        object.__setattr__(self, "trials", pooled)

    @property
    def problem(self) -> Problem:
        """Return the problem that the sweep was asked to solve."""
        return self.request.problem

    @property
    def best(self) -> Trial | None:
        """Return the winner, or None if no trial finished."""
        return self.verdict.best.trial if self.verdict else None

    @property
    def baseline(self) -> Trial | None:
        """Return the trial that the winner is compared with, or None if there is none."""
        if self.verdict is None or self.verdict.baseline is None:
            return None
        return self.verdict.baseline.trial

    @property
    def speedup(self) -> float | None:
        """Return the baseline's step time over the winner's, or None if either is missing."""
        if self.best is None or self.baseline is None:
            return None
        return figures_of(self.baseline).time_per_batch_s / figures_of(self.best).time_per_batch_s

    @property
    def changes(self) -> dict[str, tuple[Choice, Choice]]:
        """Return each setting that the winner changes, with the baseline's value and its own."""
        baseline_recipe = self.request.baseline
        if baseline_recipe is None and self.baseline:
            baseline_recipe = self.baseline.recipe
        if self.best is None or baseline_recipe is None:
            return {}
        before = self._settings_of(self.problem.model, baseline_recipe)
        after = self._settings_of(self.best.model, self.best.recipe)
        return {key: (value, after[key]) for key, value in before.items() if value != after[key]}

    @property
    def ranked(self) -> list[Trial]:
        """Return the trials that have figures, the best figure first, whether or not it may win.

        A full trial takes the place of its proxy. Those that are `set_apart` follow all others.
        """
        return [*self.rivals, *self.set_apart]

    @cached_property
    def rivals(self) -> list[Trial]:
        """Return the trials whose figures compare with each other, the best figure first."""
        measured = rivals(self.problem, current_trials(self.trials))
        if self.request.search.seeks_speed:
            return sorted(measured, key=lambda trial: figures_of(trial).time_per_batch_s)
        return sorted(measured, key=lambda trial: figures_of(trial).peak_bytes)

    @cached_property
    def set_apart(self) -> list[Trial]:
        """Return the trials that finished but are not ranked, in order of number.

        The gate rejected them, or their technique is emulated or needs far more steps.
        """
        ranked = {trial.number for trial in self.rivals}
        measured = [trial for trial in current_trials(self.trials) if trial.outcome.figures]
        return [trial for trial in measured if trial.number not in ranked]

    @property
    def failed(self) -> list[Trial]:
        """Return the trials that have no figures, for whatever reason."""
        return [trial for trial in current_trials(self.trials) if not trial.outcome.figures]

    @property
    def unmeasured(self) -> list[Trial]:
        """Return the trials that crashed or timed out but might have won, likely fastest first."""
        trials = [trial for trial in self.failed if trial.outcome.status in ("failed", "timeout")]
        return sorted(trials, key=lambda trial: trial.prediction.step_time_s)

    @property
    def device_s(self) -> dict[Fidelity, float]:
        """Return the device-seconds of all trials, probes and repeats, by fidelity level."""
        outcomes = [trial.outcome for trial in (*self.trials, *self.retried, *self.probes)]
        outcomes += [repeat.outcome for repeat in self.repeats]
        spent_s = dict.fromkeys(get_args(Fidelity), 0.0)
        for outcome in outcomes:
            device_s = outcome.device_s
            if device_s is None:  # Its time was not stored, so only its steps count.
                device_s = self.problem.cluster.devices * sum(step.time_s for step in outcome.steps)
            spent_s[outcome.trainer] += device_s
        return spent_s

    @property
    def gpu_hours(self) -> float:
        """Return all that the sweep has spent, as `search.gpu_hours` counts it."""
        spent_s = self.device_s
        return (spent_s["slice"] + spent_s["full"] + self.lost_device_s) / 3600

    def standing_of(self, trial: Trial) -> Standing:
        """Return the trial with the interval of its speed, and the single runs behind it."""
        if self.verdict and trial.number in self.verdict.standings:
            return self.verdict.standings[trial.number]
        return Standing(trial=trial, first_run=trial.outcome)

    def runs_of(self, trial: Trial) -> list[Outcome]:
        """Return each single run of the trial's recipe: its own, and then its repeats."""
        repeats = [repeat.outcome for repeat in self.repeats if repeat.number == trial.number]
        return [self.standing_of(trial).first_run, *repeats]

    def place_of(self, trial: Trial) -> Place | None:
        """Return how the verdict names the trial, or None if it does not."""
        verdict = self.verdict
        if verdict is None or self.request.search.must_pass:
            return None
        if trial.number == verdict.best.trial.number:
            return "winner"
        if trial.number in verdict.tied:
            return "tie"
        if trial.number in verdict.unconfirmed:
            return "unconfirmed"
        return "dropped" if trial.number in verdict.dropped else None

    def proxy_of(self, trial: Trial) -> Trial | None:
        """Return the trace or slice that screened the trial's recipe, which may be the trial."""
        for other in self.trials:
            is_same_recipe = (other.model, other.recipe) == (trial.model, trial.recipe)
            if is_same_recipe and not other.outcome.is_full:
                return other
        return None

    def problem_of(self, trial: Trial) -> Problem:
        """Return the problem with the trial's own model, which differs if models are searched."""
        return self.request.problem_of(trial.model)

    def label(self, trial: Trial) -> str:
        """Return the short name of the trial's recipe, and of its model if models are searched."""
        return self.request.label(trial.model, trial.recipe)

    def has_headroom(self, trial: Trial) -> bool:
        """Return whether the trial left `search.headroom` of the memory free."""
        return self.request.leaves_headroom(trial.outcome)

    def to_json(self) -> dict[str, Any]:
        """Return what `autotune sweep --json` prints."""
        verdict = self.verdict
        finalists = verdict.finalists if verdict else ()
        pareto_front = verdict.front if verdict else ()
        return {
            "out": str(self.out),
            "model": self.problem.model.name,
            "parameters": self._parameters_of(self.problem.model),
            "approximate": self.problem.model.approximate,
            "memory_limit_gib": self.problem.cluster.most_memory_bytes / GIB,
            "objective": list(self.request.search.objective),
            "stop_reason": self.stop_reason,
            "device_s": sum(self.device_s.values()),
            "device_s_by_trainer": self.device_s,
            "gpu_hours": self.gpu_hours,
            "gpu_hours_lost": self.lost_device_s / 3600,
            "gpu_hours_budget": self.request.search.gpu_hours,
            "verdict": verdict.kind if verdict else None,
            "best": self._trial_json(self.best) if self.best else None,
            "baseline": self._trial_json(self.baseline) if self.baseline else None,
            "speedup": self.speedup,
            "speedup_interval": _interval_json(verdict.speedup_interval) if verdict else None,
            "changes": {key: {"from": old, "to": new} for key, (old, new) in self.changes.items()},
            "tied": list(verdict.tied) if verdict else [],
            "unconfirmed": list(verdict.unconfirmed) if verdict else [],
            "dropped": list(verdict.dropped) if verdict else [],
            "set_apart": [trial.number for trial in self.set_apart],
            "unmeasured": [trial.number for trial in self.unmeasured],
            "finalists": [self._trial_json(finalist.trial) for finalist in finalists],
            "pareto_front": [self._trial_json(trial) for trial in pareto_front],
            "trials": [self._trial_json(trial) for trial in self.trials],
            "retried": [self._trial_json(trial) for trial in self.retried],
            "probes": [self._probe_json(probe) for probe in self.probes],
            "lessons": [lesson.to_json() for lesson in self.lessons],
            **self._tuned_json(),
        }

    def _tuned_json(self) -> dict[str, Any]:
        if self.tuned:
            return self.tuned.to_json()
        has_a_command = self.request.trainer.capabilities.edits_command
        return {"command": None, "edits": []} if has_a_command else {}

    def _parameters_of(self, model: Model) -> int:
        """Return the parameters that the first run counted, or else the model's."""
        setup = self.request.setup
        return setup.parameters if setup and setup.parameters else model.parameters

    def _nominal_tokens_json(self, trial: Trial) -> dict[str, int | None]:
        """Return the tokens in a step of a command whose rows are all full. A count replaces it."""
        if not self.request.trainer.capabilities.edits_command:
            return {}
        tokens = self.problem.job.tokens_per_step if trial.outcome.figures else None
        return {"tokens_per_step": tokens}

    def _trial_json(self, trial: Trial) -> dict[str, Any]:
        standing = self.standing_of(trial)
        return {
            "number": trial.number,
            "model": self.request.shape_of(trial.model),
            "parameters": self._parameters_of(trial.model),
            **self._nominal_tokens_json(trial),
            **entry_json(self.problem_of(trial), trial.recipe, trial.outcome),
            "tokens_per_s_per_device_interval": _interval_json(standing.interval),
            "tokens_per_s_per_device_repeats": list(standing.repeats),
            "single_runs": [_single_run_json(run) for run in self.runs_of(trial)],
            "has_headroom": self.has_headroom(trial) if trial.outcome.figures else None,
            "gate": trial.gate.to_json(trial.recipe.technique) if trial.gate else None,
            "predicted": {
                "step_time_s": trial.prediction.step_time_s,
                "tokens_per_s_per_device": trial.prediction.tokens_per_s_per_device,
                "fit_probability": trial.prediction.fit_probability,
                "peak_gib": trial.prediction.peak_bytes / GIB,
            },
        }

    def _probe_json(self, probe: Trial) -> dict[str, Any]:
        """Return a probe's entry without its times, which are only predicted."""
        entry = self._trial_json(probe)
        return {key: entry[key] for key in PROBE_KEYS}

    def _settings_of(self, model: Model, recipe: Recipe) -> dict[str, Choice]:
        """Return the model's searched fields and all of the recipe's, by their dotted keys."""
        settings = {f"model.{name}": value for name, value in self.request.shape_of(model).items()}
        return settings | {f"recipe.{name}": value for name, value in recipe.values.items()}


def _interval_json(interval: tuple[float, float] | None) -> list[float] | None:
    return list(interval) if interval else None


def _single_run_json(run: Outcome) -> dict[str, Any]:
    figures = run.figures
    return {
        "status": run.status,
        "tokens_per_s_per_device": figures.tokens_per_s_per_device if figures else None,
        "step_time_s": figures.step_time_s if figures else None,
        "step_time_spread_s": figures.step_time_spread_s if figures else None,
        "mfu": figures.mfu if figures else None,
        "peak_gib": figures.peak_bytes / GIB if figures else None,
    }
