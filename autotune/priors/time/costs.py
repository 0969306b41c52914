"""The cost of some work in the forward and in the backward pass."""

from dataclasses import dataclass, field

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.rates import Rates
from autotune.workload.kernels import Elementwise

# The categories of a device's own work, as against its waits for links and for the host.
DEVICE_CATEGORIES = ("matmul", "attention", "scan", "memory_bound", "quantisation")
# Memory-bound work in backward, as a multiple of that in forward.
BACKWARD_TRAFFIC = 1.7
BACKWARD_OPERATORS = 1.5
# The share of tp's or cp's traffic that hides behind as much compute.
OVERLAP_HIDES = 0.75


@dataclass(frozen=True)
class PassCosts:
    """Seconds by category, with the count of operators under "operators"."""

    forward: Tally = field(default_factory=Tally)
    backward: Tally = field(default_factory=Tally)

    def __add__(self, other: "PassCosts") -> "PassCosts":
        return PassCosts(self.forward + other.forward, self.backward + other.backward)

    def __mul__(self, factor: Column) -> "PassCosts":
        return PassCosts(self.forward * factor, self.backward * factor)

    def when(self, condition: Column) -> "PassCosts":
        """Return these costs for the recipes that meet the condition, and none for the others."""
        return PassCosts(self.forward.when(condition), self.backward.when(condition))


def filed_under(category: str, cost: Tally) -> Tally:
    """Return the cost with all of the device's own work under this one category."""
    others = {name: part for name, part in cost.items() if name not in DEVICE_CATEGORIES}
    return Tally({**others, category: cost.total_of(*DEVICE_CATEGORIES)})


def elementwise_cost(rates: Rates, kernel: Elementwise) -> PassCosts:
    """Return the cost of work that is bound by memory."""
    forward_s = kernel.moved_bytes / rates.memory_bytes_per_s
    forward = Tally(memory_bound=forward_s, operators=kernel.operators)
    if not kernel.has_backward:
        return PassCosts(forward)
    backward = Tally(
        memory_bound=BACKWARD_TRAFFIC * forward_s, operators=BACKWARD_OPERATORS * kernel.operators
    )
    return PassCosts(forward, backward)


def exposed_s(rates: Rates, traffic_s: Column, compute_s: Column) -> Column:
    """Return how long a layer waits for traffic that runs beside so much compute."""
    if not rates.asynchronous:
        return traffic_s
    return traffic_s - OVERLAP_HIDES * np.minimum(traffic_s, compute_s)
