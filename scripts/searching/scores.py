"""Follow a method through a sweep, and score what it tried."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from autotune.schema.request import SearchSettings
from searching.methods import Method
from searching.sweep import Sweep

NEAR_THE_BEST = 0.02
SWEEP_TRIALS = SearchSettings.trials
# A method that has had this many trials is given up on, and counts as if the last had found it.
MOST_TRIALS = 30


@dataclass(frozen=True)
class Attempt:
    """An attempt is what one method tried in one sweep."""

    sweep: Sweep
    order: list[int]
    stops_after: int
    """The trials of a sweep with the default settings, which may stop by itself."""

    @property
    def regrets(self) -> list[float]:
        """The share of the best speed that is still missing after each trial."""
        return list(accumulate(map(self.sweep.regret, self.order), min))

    @property
    def found(self) -> bool:
        """Whether any trial was near the best."""
        return self.regrets[-1] <= NEAR_THE_BEST

    @property
    def trials(self) -> int:
        """The trials until one is near the best, or all of them if none is."""
        return min(len(self.order), 1 + sum(regret > NEAR_THE_BEST for regret in self.regrets))

    @property
    def ooms(self) -> int:
        """The trials that run out of memory before the sweep stops."""
        return sum(not self.sweep.fits[row] for row in self.order[: self.stops_after])

    @property
    def shortfall(self) -> float:
        """The share of the best speed that the fastest measured trial lacks when it stops."""
        outcomes = self.sweep.outcomes
        winner = max(self.order[: self.stops_after], key=lambda row: outcomes[row].speed or 0)
        return self.sweep.regret(winner)

    def cost(self, trials: int) -> float:
        """Return the device-seconds of the first so many trials, over those of the best recipe's.

        As a ratio, the largest clusters do not outweigh the rest.
        """
        sweep = self.sweep
        best = int(np.argmax(sweep.speed * sweep.fits))
        return float(sweep.device_seconds[self.order[:trials]].sum() / sweep.device_seconds[best])


def attempt(method: Method, sweep: Sweep) -> Attempt:
    """Follow the method for a sweep's trials, and on until it is near the best or given up on."""
    order: list[int] = []
    stops_after = SWEEP_TRIALS
    found = False
    for row, converged in method(sweep):
        if converged:
            stops_after = min(stops_after, len(order))
        order.append(row)
        found = found or sweep.regret(row) <= NEAR_THE_BEST
        if len(order) == MOST_TRIALS or (found and len(order) >= SWEEP_TRIALS):
            break
    return Attempt(sweep, order, min(stops_after, len(order)))


@dataclass(frozen=True, kw_only=True)
class Score:
    """A score sums up one method's attempts. All are means unless their names say otherwise."""

    trials: float
    trials_p95: int
    most_trials: int
    given_up_share: float
    cost_to_find: float
    ooms: float
    stops_after: float
    cost_to_stop: float
    shortfall: float
    worst_shortfall: float

    @classmethod
    def of(cls, attempts: Sequence[Attempt]) -> "Score":
        """Return the score of these attempts."""
        trials = [one.trials for one in attempts]
        shortfalls = [one.shortfall for one in attempts]
        return cls(
            trials=statistics.fmean(trials),
            trials_p95=int(np.quantile(trials, 0.95, method="inverted_cdf")),
            most_trials=max(trials),
            given_up_share=statistics.fmean(not one.found for one in attempts),
            cost_to_find=statistics.fmean(one.cost(one.trials) for one in attempts),
            ooms=statistics.fmean(one.ooms for one in attempts),
            stops_after=statistics.fmean(one.stops_after for one in attempts),
            cost_to_stop=statistics.fmean(one.cost(one.stops_after) for one in attempts),
            shortfall=statistics.fmean(shortfalls),
            worst_shortfall=max(shortfalls),
        )


def score(method: Method, sweeps: Iterable[Sweep]) -> Score:
    """Return the method's score on these sweeps."""
    return Score.of([attempt(method, sweep) for sweep in sweeps])
