"""A sweep to replay is a prior, what each trial would show, and the truth to score it by."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.priors.columns import Column
from autotune.schema.problem import Problem
from autotune.search.cost import TrialCost
from autotune.search.observations import Observation
from autotune.search.prior import Prior
from autotune.search.regression import Array

TRIAL_STEPS = 10


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A sweep is simulated or published. A method sees its prior, its cost and its outcomes."""

    prior: Prior
    outcomes: Sequence[Observation]
    """What a trial of each row shows."""
    cost: TrialCost
    speed: Array
    """Each row's true tokens/s/device. For an OOM it is that of the step that fails."""
    fits: Array
    device_seconds: Array
    """What a trial of each row costs."""
    seed: int = 0
    """The seed of the methods that draw at random."""

    def regret(self, row: int) -> float:
        """Return the share of the best speed that this row lacks. An OOM lacks all of it."""
        if not self.fits[row]:
            return 1.0
        return float(1 - self.speed[row] / self.speed[self.fits].max())


def trial_cost(problem: Problem, startup_s: float) -> TrialCost:
    """Return the cost of the problem's trials, if they take this long to start."""
    tokens = problem.job.tokens_per_step / problem.cluster.devices
    return TrialCost(startup_s=startup_s, steps=TRIAL_STEPS, tokens_per_step_per_device=tokens)


def device_seconds_of(problem: Problem, startup_s: float, speed: Column, fits: Column) -> Column:
    """Return what trials at these speeds cost. No method's trials are cut short by pruning."""
    cost = trial_cost(problem, startup_s)
    return problem.cluster.devices * np.where(fits, cost.finished_s(speed), cost.oom_s(speed))
