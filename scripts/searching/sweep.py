"""A sweep to replay is a prior, what each trial would show, and the truth to score it by."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.search.cost import TrialCost
from autotune.search.prior import Prior
from autotune.search.regression import Array
from autotune.search.residuals import Observation


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A sweep is simulated or published. A method sees its prior, its cost and its outcomes."""

    prior: Prior
    outcomes: Sequence[Observation]
    """What a trial of each row shows."""
    cost: TrialCost
    devices: int
    speed: Array
    """Each row's true tokens/s/device. For an OOM it is that of the step that fails."""
    fits: Array
    seed: int = 0
    """The seed of the methods that draw at random."""

    def regret(self, row: int) -> float:
        """Return the share of the best speed that this row lacks. An OOM lacks all of it."""
        if not self.fits[row]:
            return 1.0
        return float(1 - self.speed[row] / self.speed[self.fits].max())

    def device_seconds(self, row: int) -> float:
        """Return what a trial of this row costs. No method's trials are cut short."""
        seconds = self.cost.finished_s if self.fits[row] else self.cost.oom_s
        return float(self.devices * seconds(self.speed[row]))
