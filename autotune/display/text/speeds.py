"""Put a speed or a difference of speeds into words, always with how well it is known."""

from autotune.schema.result import CONFIDENCE, SweepResult
from autotune.schema.trial import Trial, figures_of
from autotune.schema.units import counted

INTERVAL_HEADER = f"{CONFIDENCE:.0%} interval"
SINGLE_RUN = "single run"
WITHIN_NOISE = "within the noise"


def interval_cell(result: SweepResult, trial: Trial) -> str:
    """Return the confidence interval of a trial's speed, or why it has none."""
    if interval := result.standing_of(trial).interval:
        low, high = interval
        return f"{low:,.0f}-{high:,.0f}"
    return "" if figures_of(trial).time_evidence == "predicted" else SINGLE_RUN


def describe_speed(result: SweepResult, trial: Trial) -> str:
    """Return a trial's speed with its interval, such as "2,146 tokens/s/device (2,095-2,198)"."""
    speed = f"{figures_of(trial).tokens_per_s_per_device:,.0f} tokens/s/device"
    interval = interval_cell(result, trial)
    return f"{speed} ({interval})" if interval else speed


def pooling_caption(result: SweepResult) -> str:
    """Return what the intervals in a table of trials rest on, or "" if there are none."""
    if not any(result.standing_of(trial).repeats for trial in result.trials):
        return ""
    return "A speed with an interval pools that recipe's repeats."


def count_repeats(result: SweepResult, trial: Trial) -> str:
    """Return how many runs a trial's speed rests on, in words."""
    repeats = result.standing_of(trial).repeats
    return counted(len(repeats), "repeat") if repeats else SINGLE_RUN


def is_within_noise(result: SweepResult, trial: Trial) -> bool:
    """Return whether the repeats cannot tell this trial's speed from the winner's."""
    interval = result.standing_of(trial).ratio_interval
    if interval is None:
        return False
    low, high = interval
    return low <= 1 <= high or result.place_of(trial) in ("tie", "unconfirmed")


def gain_certainty(result: SweepResult, trial: Trial) -> str:
    """Return how well the trial's gain in speed over the winner is known, or "" if predicted."""
    standing = result.standing_of(trial)
    if figures_of(trial).time_evidence == "predicted":
        return ""
    if standing.ratio_interval is None:
        return "from single runs"
    if is_within_noise(result, trial):
        return WITHIN_NOISE if standing.repeats else f"{SINGLE_RUN}, {WITHIN_NOISE}"
    if not standing.repeats:
        return f"from a {SINGLE_RUN}"
    low, high = standing.ratio_interval
    return f"{low - 1:+.1%} to {high - 1:+.1%}"


def speedup_certainty(result: SweepResult, baseline: Trial) -> str:
    """Return how well the speed-up over the baseline is known, or "" if it is predicted."""
    interval = result.verdict.speedup_interval if result.verdict else None
    if interval is None:
        return gain_certainty(result, baseline)
    low, high = interval
    text = f"{low:.2f}-{high:.2f}"
    return f"{text}, {WITHIN_NOISE}" if is_within_noise(result, baseline) else text
