"""The pruner cuts short a trial that is clearly slow."""

from collections.abc import Callable

import optuna
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial

STEPS_TO_JUDGE = 2  # warm-up steps do not count
CLEARLY_SLOWER = 1.25


class SlowTrialPruner(BasePruner):
    """This pruner judges trials that report the speed of each timed step."""

    def __init__(self, best_speed: Callable[[], float]) -> None:
        self._best_speed = best_speed

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        """Return whether the trial is clearly slower than the best so far.

        Only its fastest step counts, since noise can only slow a step.
        """
        speeds = trial.intermediate_values.values()
        return len(speeds) >= STEPS_TO_JUDGE and CLEARLY_SLOWER * max(speeds) < self._best_speed()
