"""What a sweep found."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from autotune.schema.outcome import Fidelity, Figures, Outcome, Trial, current_trials, entry_json
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice
from autotune.schema.request import Request
from autotune.schema.units import GIB

StopReason = Literal["trials", "time", "converged", "exhausted", "failing", "interrupted", "error"]
# In a sweep's folder.
MANIFEST = "sweep.json"
CONFIG = "config.yaml"
BEST_RUN = "best.json"
TRIALS = "trials"  # with a folder for each run

CONFIDENCE = 0.9  # of a measured interval


def figures_of(trial: Trial) -> Figures:
    assert trial.outcome.figures is not None, "only for trials that are ok or pruned"
    return trial.outcome.figures


@dataclass(frozen=True, kw_only=True)
class Repeat:
    """One more run of a finalist."""

    number: int  # of its trial
    finalists: tuple[int, ...]  # the trials that it was interleaved with
    outcome: Outcome


@dataclass(frozen=True, kw_only=True)
class Finalist:
    trial: Trial  # with the figures of its repeats, if it has any
    repeats: tuple[float, ...] = ()  # tokens/s/device, as is the interval
    interval: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    best: Finalist
    baseline: Finalist | None
    keep_yours: bool
    finalists: tuple[Finalist, ...]  # fastest first
    fastest: Finalist  # of those that may win
    tied: tuple[int, ...]  # the other trials that, like the winner, cannot be told from it
    speedup_interval: tuple[float, float] | None
    front: tuple[Trial, ...]  # with several objectives, fastest first
    dropped: tuple[int, ...]  # trials that were ok, but not when run again

    @property
    def kind(self) -> Literal["keep_yours", "tie", "winner"]:
        return "keep_yours" if self.keep_yours else "tie" if self.tied else "winner"


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    out: Path
    request: Request
    trials: tuple[Trial, ...]  # by number, each with the figures of its own run
    stop_reason: StopReason
    verdict: Verdict | None  # None if no trial finished
    repeats: tuple[Repeat, ...] = ()
    retried: tuple[Trial, ...] = ()  # failed trials that a resume has run again, under new numbers

    @property
    def problem(self) -> Problem:
        return self.request.problem

    @property
    def ranked(self) -> list[Trial]:
        """The trials that have figures, the best first run first. A full trial takes the place of its proxy."""
        measured = (trial for trial in current_trials(self.trials) if trial.outcome.figures)
        figure = "step_time_s" if self.request.search.seeks_speed else "peak_bytes"
        return sorted(measured, key=lambda trial: getattr(figures_of(trial), figure))

    @property
    def failed(self) -> list[Trial]:
        return [trial for trial in current_trials(self.trials) if not trial.outcome.figures]

    @property
    def unmeasured(self) -> list[Trial]:
        """The trials that crashed or timed out, and so might have won. The fastest by its prediction is first."""
        trials = (trial for trial in self.failed if trial.outcome.status in ("failed", "timeout"))
        return sorted(trials, key=lambda trial: trial.prediction.step_time_s)

    @property
    def device_s(self) -> dict[Fidelity, float]:
        """What the trials and the finals took. Of a run whose time was not stored, only the steps count."""
        spent = dict.fromkeys(get_args(Fidelity), 0.0)
        outcomes = [trial.outcome for trial in (*self.trials, *self.retried)]
        for outcome in [*outcomes, *(repeat.outcome for repeat in self.repeats)]:
            in_steps_s = self.problem.cluster.devices * sum(step.time_s for step in outcome.steps)
            spent[outcome.trainer] += in_steps_s if outcome.device_s is None else outcome.device_s
        return spent

    def proxy_of(self, trial: Trial) -> Trial | None:
        """The trial that screened its recipe, which may be itself."""
        alike = (
            each for each in self.trials if (each.model, each.recipe) == (trial.model, trial.recipe)
        )
        return next((each for each in alike if each.outcome.trainer != "full"), None)

    @property
    def best(self) -> Trial | None:
        return self.verdict.best.trial if self.verdict else None

    @property
    def baseline(self) -> Trial | None:
        return self.verdict.baseline.trial if self.verdict and self.verdict.baseline else None

    @property
    def speedup(self) -> float | None:
        if self.best is None or self.baseline is None:
            return None
        return figures_of(self.baseline).step_time_s / figures_of(self.best).step_time_s

    @property
    def changes(self) -> dict[str, tuple[Choice, Choice]]:
        """Each setting in which the winner differs from the baseline: (the baseline's value, the winner's)."""
        request, best = self.request, self.best
        old = request.baseline or (self.baseline.recipe if self.baseline else None)
        if best is None or old is None:
            return {}
        before = {
            **_dotted("model", request.shape_of(request.problem.model)),
            **_dotted("recipe", old.values),
        }
        after = {
            **_dotted("model", request.shape_of(best.model)),
            **_dotted("recipe", best.recipe.values),
        }
        return {key: (value, after[key]) for key, value in before.items() if value != after[key]}

    def problem_of(self, trial: Trial) -> Problem:
        return self.request.problem_of(trial.model)

    def label(self, trial: Trial) -> str:
        return self.request.label(trial.model, trial.recipe)

    def has_headroom(self, trial: Trial) -> bool:
        return figures_of(trial).peak_bytes <= self.request.most_peak_bytes

    def to_json(self) -> dict[str, Any]:
        verdict = self.verdict
        return {
            "out": str(self.out),
            "model": self.problem.model.name,
            "parameters": self.problem.model.parameters,
            "approximate": self.problem.model.approximate,
            "memory_limit_gib": self.problem.cluster.memory_bytes / GIB,
            "objective": list(self.request.search.objective),
            "stop_reason": self.stop_reason,
            "device_s": sum(self.device_s.values()),
            "device_s_by_trainer": self.device_s,
            "verdict": verdict and verdict.kind,
            "best": verdict and self._finalist_json(verdict.best),
            "baseline": verdict and verdict.baseline and self._finalist_json(verdict.baseline),
            "speedup": self.speedup,
            "speedup_interval": verdict
            and verdict.speedup_interval
            and list(verdict.speedup_interval),
            "changes": {key: {"from": old, "to": new} for key, (old, new) in self.changes.items()},
            "tied": list(verdict.tied if verdict else ()),
            "dropped": list(verdict.dropped if verdict else ()),
            "unmeasured": [trial.number for trial in self.unmeasured],
            "finalists": [
                self._finalist_json(each) for each in (verdict.finalists if verdict else ())
            ],
            "pareto_front": [
                self._trial_json(trial) for trial in (verdict.front if verdict else ())
            ],
            "trials": [self._trial_json(trial) for trial in self.trials],
            "retried": [self._trial_json(trial) for trial in self.retried],
        }

    def _finalist_json(self, finalist: Finalist) -> dict[str, Any]:
        return {
            **self._trial_json(finalist.trial),
            "tokens_per_s_per_device_interval": finalist.interval and list(finalist.interval),
            "tokens_per_s_per_device_repeats": list(finalist.repeats),
        }

    def _trial_json(self, trial: Trial) -> dict[str, Any]:
        predicted = asdict(trial.prediction)
        predicted["peak_gib"] = predicted.pop("peak_bytes") / GIB
        return {
            "number": trial.number,
            "model": self.request.shape_of(trial.model),
            "parameters": trial.model.parameters,
            **entry_json(self.problem_of(trial), trial.recipe, trial.outcome),
            "has_headroom": trial.outcome.figures and self.has_headroom(trial),
            "gate": trial.gate and trial.gate.to_json(),
            "predicted": predicted,
        }


def _dotted(section: str, values: dict[str, Choice]) -> dict[str, Choice]:
    return {f"{section}.{name}": value for name, value in values.items()}
