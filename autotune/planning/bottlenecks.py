"""Find what holds the best recipe back."""

from dataclasses import dataclass

import numpy as np

from autotune.planning.estimate import Estimate
from autotune.planning.ranking import Ranking
from autotune.schema.units import format_bytes

# A wait that takes a smaller share of the step is no bottleneck: the arithmetic itself is.
SMALLEST_SHARE = 0.1
# How many times the device's memory to consider. With no limit, memory would always be what binds.
MORE_MEMORY = 2
# A step within this factor of the fastest counts as just as fast.
AS_FAST = 1.02
# Each kind of wait, with the parts of the step that it covers and the words for it.
WAITS = {
    "network": (("tp", "cp", "ep", "pp", "dp"), "waits for collectives"),
    "pipeline": (("bubble",), "is the pipeline filling and draining"),
    "host": (("launch",), "waits for the host to issue kernels"),
    "offload": (("offload",), "waits for offloaded tensors and the host's optimizer step"),
    "generation": (("generation",), "generates completions"),
}


@dataclass(frozen=True)
class Bottleneck:
    """What limits a recipe's speed."""

    name: str  # compute, memory, or one of WAITS
    message: str


def bottleneck_of(ranking: Ranking, best: Estimate) -> Bottleneck:
    """Return the limit whose removal would shorten the best recipe's step most."""
    time_s = best.account.time_s
    total_s = sum(time_s.values())
    by_share = {}
    waiting_s = 0.0
    for name, (parts, words) in WAITS.items():
        wait_s = sum(time_s[part] for part in parts)
        waiting_s += wait_s
        share = wait_s / total_s
        by_share[share] = Bottleneck(name, f"{share:.0%} of the step {words}")

    larger = _best_with_more_memory(ranking)
    step_s, larger_step_s = best.prediction.step_time_s, larger.prediction.step_time_s
    by_share[1 - larger_step_s / step_s] = Bottleneck(
        "memory",
        f"{larger.name} would be {step_s / larger_step_s - 1:.0%} faster, "
        f"but peaks at {format_bytes(larger.prediction.peak_bytes)}",
    )

    if max(by_share) >= SMALLEST_SHARE:
        return by_share[max(by_share)]
    return Bottleneck(
        "compute", f"the devices compute for {1 - waiting_s / total_s:.0%} of the step"
    )


def _best_with_more_memory(ranking: Ranking) -> Estimate:
    """Return the recipe with the lowest peak among the fastest that a larger device would fit."""
    estimates = ranking.estimates
    within_reach = estimates.memory_use <= max(MORE_MEMORY, estimates.memory_use.min())
    fastest_s = estimates.step_time_s[within_reach].min()
    rows = np.flatnonzero(within_reach & (estimates.step_time_s <= AS_FAST * fastest_s))
    return Estimate.of(ranking, int(rows[np.argmin(estimates.reserved_bytes[rows])]))
