"""Say why the winner wins: which parts of a step take less time than the baseline's."""

from collections.abc import Mapping

from autotune.display.text.speeds import is_within_noise
from autotune.priors.account import account_of
from autotune.schema.result import SweepResult
from autotune.schema.units import format_seconds

TIME_NAMES = {
    "matmul": "matmuls",
    "memory_bound": "memory-bound kernels",
    "launch": "kernel launches",
    "tp": "tensor-parallel communication",
    "cp": "context-parallel communication",
    "ep": "expert-parallel communication",
    "pp": "pipeline communication",
    "bubble": "the pipeline bubble",
    "dp": "data-parallel communication",
    "optimizer": "the optimizer",
    "reference": "the reference model",
}
# A change that is a smaller share of the baseline's step is not named.
SMALLEST_SHARE = 0.01
MOST_PARTS_NAMED = 3


def why_it_wins(result: SweepResult) -> str | None:
    """Return where the winner saves time, or None if it is not clearly faster than the baseline.

    A trial times only the whole step, so the parts are the prior's.
    """
    best, baseline = result.best, result.baseline
    if best is None or baseline is None or (result.speedup or 1) <= 1:
        return None
    if is_within_noise(result, baseline):
        return None
    before_s = account_of(result.problem_of(baseline), baseline.recipe).time_s
    after_s = account_of(result.problem_of(best), best.recipe).time_s
    smallest_s = SMALLEST_SHARE * sum(before_s.values())
    saved = _largest_decreases(before_s, after_s, smallest_s)
    added = _largest_decreases(after_s, before_s, smallest_s)
    speedup = sum(before_s.values()) / sum(after_s.values())

    if speedup <= 1 or not saved:
        text = f"the prior does not explain it: it expected {speedup:.2f}x"
    else:
        text = f"by the prior, each step saves {saved}"
        if added:
            text += f"; it adds {added}"
        text += f". That predicts {speedup:.2f}x"
    if best.recipe.extra != baseline.recipe.extra:
        text += "; your switches are not estimated"
    return text


def _largest_decreases(
    from_s: Mapping[str, float], to_s: Mapping[str, float], smallest_s: float
) -> str:
    """Return the parts of a step that shrink the most, such as "3 ms on matmuls"."""
    decreases_s = sorted(((from_s[name] - to_s[name], name) for name in from_s), reverse=True)
    return ", ".join(
        f"{format_seconds(time_s)} on {TIME_NAMES.get(name, name)}"
        for time_s, name in decreases_s[:MOST_PARTS_NAMED]
        if time_s >= smallest_s
    )
