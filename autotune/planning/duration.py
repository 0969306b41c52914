"""The days that a whole training takes, with its interruptions, and how sure they are."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist, fmean
from typing import Any

from autotune.planning.goodput import FAILURE_RATE_SPREAD, HOUR_S, Interruptions
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.units import GIB

DAY_S = 24 * HOUR_S
FAILURE_RATES = 21  # This many equally likely rates stand for all that a cluster may have.
BISECTIONS = 30
NORMAL = NormalDist()


@dataclass(frozen=True, kw_only=True)
class Duration:
    """This is the wall-clock time of a training, with a checkpoint at the best interval."""

    training_s: float
    """The time of its steps alone."""
    step_s: float
    time_error: float
    """The standard deviation of log(real time / predicted time) for those steps."""
    interruptions: Interruptions
    deadline_days: float | None = None

    @property
    def checkpoint_interval_s(self) -> float:
        """The training time between two checkpoints that ends the training soonest."""
        return self.interruptions.best_interval_s(self.step_s, self.training_s)

    @property
    def goodput(self) -> float:
        """The share of the wall-clock time that is spent on steps which are kept."""
        return self.interruptions.goodput(self.checkpoint_interval_s)

    @property
    def days(self) -> float:
        """The days at the median speed and the median failure rate."""
        return self.training_s / self.goodput / DAY_S

    @property
    def failures(self) -> float:
        """The number of failures to expect."""
        return self.days * DAY_S / self.interruptions.between_failures_s

    @property
    def days_interval(self) -> tuple[float, float]:
        """The bounds that hold the real days with a chance of INTERVAL."""
        return self._days_at_chance(0.5 - INTERVAL / 2), self._days_at_chance(0.5 + INTERVAL / 2)

    @property
    def meets_deadline(self) -> bool:
        """Whether the median days are within `job.days`, if that is set."""
        return self.deadline_days is None or self.days <= self.deadline_days

    def chance_within(self, days: float) -> float:
        """Return the chance of ending within these days, over the speeds and the failure rates."""
        error = max(self.time_error, 1e-9)
        return fmean(
            NORMAL.cdf(math.log(days / at_rate) / error) for at_rate in self._days_by_failure_rate
        )

    def to_json(self) -> dict[str, Any]:
        """Return the `training` key of an entry."""
        interruptions = self.interruptions
        deadline = None
        if self.deadline_days:
            deadline = {
                "days": self.deadline_days,
                "met": self.meets_deadline,
                "probability": self.chance_within(self.deadline_days),
            }
        return {
            "days_of_steps": self.training_s / DAY_S,
            "goodput": self.goodput,
            "failures": self.failures,
            "between_failures_s": interruptions.between_failures_s,
            "restart_s": interruptions.restart_s,
            "checkpoint_gib": interruptions.checkpoint_bytes / GIB,
            "checkpoint_s": interruptions.checkpoint_s,
            "checkpoint_interval_s": self.checkpoint_interval_s,
            "assumed": [f"cluster.{name}" for name in interruptions.assumed],
            "deadline": deadline,
        }

    @cached_property
    def _days_by_failure_rate(self) -> list[float]:
        """The days at each of the equally likely failure rates. A stated rate is taken as known."""
        if "device_hours_per_failure" not in self.interruptions.assumed:
            return [self.days]
        deviation = math.log(FAILURE_RATE_SPREAD) / NORMAL.inv_cdf(0.9)
        days = []
        for index in range(FAILURE_RATES):
            factor = math.exp(deviation * NORMAL.inv_cdf((index + 0.5) / FAILURE_RATES))
            interruptions = self.interruptions.with_failure_rate_times(factor)
            interval_s = interruptions.best_interval_s(self.step_s, self.training_s)
            days.append(self.training_s / interruptions.goodput(interval_s) / DAY_S)
        return days

    def _days_at_chance(self, chance: float) -> float:
        widest = math.exp(3 * self.time_error)
        low = min(self._days_by_failure_rate) / widest
        high = max(self._days_by_failure_rate) * widest
        for _ in range(BISECTIONS):
            middle = math.sqrt(low * high)
            if self.chance_within(middle) < chance:
                low = middle
            else:
                high = middle
        return high
