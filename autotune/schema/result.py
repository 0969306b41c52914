"""What a sweep found."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from autotune.schema.outcome import Figures, Trial, entry_json
from autotune.schema.problem import Problem
from autotune.schema.units import GIB

StopReason = Literal["trials", "exhausted", "interrupted", "error"]


def figures_of(trial: Trial) -> Figures:
    assert trial.outcome.figures is not None, "only for trials that are ok"
    return trial.outcome.figures


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    out: Path
    problem: Problem
    trials: tuple[Trial, ...]  # by number
    stop_reason: StopReason

    @property
    def ranked(self) -> list[Trial]:
        """The trials that are ok, fastest first."""
        finished = (trial for trial in self.trials if trial.outcome.status == "ok")
        return sorted(finished, key=lambda trial: figures_of(trial).step_time_s)

    @property
    def best(self) -> Trial | None:
        return next(iter(self.ranked), None)

    @property
    def baseline(self) -> Trial | None:
        return min(self.ranked, key=lambda trial: self.problem.intricacy(trial.recipe), default=None)

    @property
    def speedup(self) -> float | None:
        if self.best is None or self.baseline is None:
            return None
        return figures_of(self.baseline).step_time_s / figures_of(self.best).step_time_s

    @property
    def too_close_to_call(self) -> list[Trial]:
        """Trials that trail the winner by no more than the two trials' mean spread."""
        ranked = [(trial, figures_of(trial)) for trial in self.ranked]
        return [
            trial
            for _, best in ranked[:1]
            for trial, other in ranked[1:]
            if other.step_time_s - best.step_time_s
            <= ((best.step_time_spread_s or 0) + (other.step_time_spread_s or 0)) / 2
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "out": str(self.out),
            "model": self.problem.model.name,
            "parameters": self.problem.model.parameters,
            "memory_limit_gib": self.problem.cluster.memory_bytes / GIB,
            "stop_reason": self.stop_reason,
            "best": self.best and self._trial_json(self.best),
            "baseline": self.baseline and self._trial_json(self.baseline),
            "speedup": self.speedup,
            "trials": [self._trial_json(trial) for trial in self.trials],
        }

    def _trial_json(self, trial: Trial) -> dict[str, Any]:
        predicted = asdict(trial.prediction)
        predicted["peak_gib"] = predicted.pop("peak_bytes") / GIB
        return {"number": trial.number, **entry_json(self.problem, trial.recipe, trial.outcome), "predicted": predicted}
