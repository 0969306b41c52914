"""Set the cost of each priced cluster against its time."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.goodput import HOUR_S

BILLION = 1e9


@dataclass(frozen=True, kw_only=True)
class CostAndTime:
    """These are the hours of a cluster's best recipe, and what they cost."""

    planned: ClusterPlan
    hours: float
    """The hours for `job.tokens`, or for a billion tokens without it."""
    hours_interval: tuple[float, float]
    price_per_hour: float
    """The price of the whole cluster."""

    @property
    def cost(self) -> float:
        """The cost of those hours."""
        return self.price_per_hour * self.hours

    def beats(self, other: "CostAndTime") -> bool:
        """Return whether this one is no slower and no dearer than the other, and differs."""
        is_no_worse = self.hours <= other.hours and self.cost <= other.cost
        return is_no_worse and (self.hours, self.cost) != (other.hours, other.cost)


def costs_and_times(clusters: Sequence[ClusterPlan]) -> list[CostAndTime]:
    """Return the figures of each cluster that has a price and a recipe, the cheapest first."""
    priced = []
    for planned in clusters:
        price = planned.cluster.price_per_device_hour
        if not (planned.ranked and price):
            continue
        best = planned.ranked[0]
        if best.duration:
            hours = 24 * best.duration.days
            low, high = (24 * days for days in best.duration.days_interval)
        else:
            hours = BILLION / best.tokens_per_s / HOUR_S
            low, high = best.uncertainty.interval(hours)
        priced.append(
            CostAndTime(
                planned=planned,
                hours=hours,
                hours_interval=(low, high),
                price_per_hour=price * planned.cluster.devices,
            )
        )
    return sorted(priced, key=lambda figures: (figures.cost, figures.hours))


def unbeaten(priced: Sequence[CostAndTime]) -> list[CostAndTime]:
    """Return those that no other beats on both the cost and the time, in their order."""
    return [figures for figures in priced if not any(other.beats(figures) for other in priced)]
