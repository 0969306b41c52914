"""When a run has hung, judged by its own step times."""

from collections.abc import Sequence

from autotune.schema.run import Failure, Run, Step
from autotune.schema.units import format_seconds

HANG_IN_STEPS = 10
STALLED_STEPS = 5


def has_stalled(steps: Sequence[Step], silent_s: float) -> bool:
    """Return whether a run that reached its deadline had stopped stepping. One that had not is just slow."""
    usual = [
        step for step in steps if not step.warmup
    ] or steps  # a warm-up step may compile for minutes
    return silent_s > STALLED_STEPS * max((step.time_s for step in usual), default=0)


def longest_silence_s(run: Run, steps: Sequence[Step], least_s: float) -> float:
    """Return how long a run that has taken these steps may be silent before it counts as hung."""
    if not steps:
        return float(
            "inf"
        )  # loading and compiling have no step to compare with, so only the deadline applies
    timed_s = [step.time_s for step in steps if not step.warmup]
    step_s = max(timed_s, default=steps[-1].time_s)
    if run.recipe.compile:
        # A new shape may compile again, which takes about as long as the first time did.
        least_s += max(step.time_s for step in steps)
    return max(least_s, HANG_IN_STEPS * step_s)


def hang_after(steps: Sequence[Step], silent_s: float) -> Failure:
    """Return the failure of a run that hung. A recipe rarely causes that, so the run is worth repeating."""
    last = steps[-1]
    message = (
        f"It hung: step {last.number} took {format_seconds(last.time_s)}, and no other came in {silent_s:.0f} s. "
        "If such a pause is normal, raise trainer.hang_s."
    )
    return Failure(status="timeout", message=message, of_machine=True)
