"""Cut short a trial that is clearly slow."""

from collections.abc import Callable

import optuna
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial

STEPS_TO_JUDGE = 2  # timed ones
CLEARLY_SLOWER = 1.25


class SlowTrialPruner(BasePruner):
    """A trial reports the speed of each timed step. Only its fastest counts, since noise can only slow a step."""

    def __init__(self, best_speed: Callable[[], float]) -> None:
        self._best_speed = best_speed

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        speeds = trial.intermediate_values.values()
        return len(speeds) >= STEPS_TO_JUDGE and CLEARLY_SLOWER * max(speeds) < self._best_speed()
