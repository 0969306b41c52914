"""Decide from a run's own step times whether it has hung."""

import math
from collections.abc import Sequence

from autotune.schema.run import Failure, Run, Step
from autotune.schema.units import format_seconds

HANG_IN_STEPS = 10
"""A run that is silent for this many of its step times has hung, and is ended early."""
STALL_IN_STEPS = 5
"""A run that has been silent for this many of its step times at its deadline has stalled."""


def has_stalled(steps: Sequence[Step], silent_s: float) -> bool:
    """Return whether a run that reached its deadline had stopped stepping, or was only slow."""
    # A warm-up step may compile for minutes, so it counts only if there is no other.
    timed_steps = [step for step in steps if not step.warmup]
    longest_step_s = max((step.time_s for step in timed_steps or steps), default=0)
    return silent_s > STALL_IN_STEPS * longest_step_s


def longest_silence_s(run: Run, steps: Sequence[Step], min_silence_s: float) -> float:
    """Return how long a run that has taken these steps may be silent before it counts as hung."""
    if not steps:
        # Loading and compiling have no step to compare with, so only the deadline applies.
        return math.inf
    timed_s = [step.time_s for step in steps if not step.warmup]
    step_s = max(timed_s, default=steps[-1].time_s)
    if run.recipe.compile:
        # A new shape may compile again, which takes about as long as the first time did.
        min_silence_s += max(step.time_s for step in steps)
    return max(min_silence_s, HANG_IN_STEPS * step_s)


def hang_failure(steps: Sequence[Step], silent_s: float) -> Failure:
    """Return the failure of a run that hung. Recipes rarely cause hangs, so it is worth a retry."""
    last = steps[-1]
    message = (
        f"It hung: step {last.number} took {format_seconds(last.time_s)}, "
        f"and no other came in {silent_s:.0f} s. If such a pause is normal, raise trainer.hang_s."
    )
    return Failure(status="timeout", message=message, of_machine=True)
