"""Put a training's duration, its deadline and the fewest devices into words."""

from collections.abc import Iterator, Sequence

from autotune.display.text.lines import Line
from autotune.planning.duration import DAY_S, Duration
from autotune.planning.fewest_devices import Fewest
from autotune.planning.goodput import HOUR_S
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.units import counted, format_bytes, rounded

TIME_UNITS = (("days", 72 * HOUR_S, 24 * HOUR_S), ("h", 2 * HOUR_S, HOUR_S), ("min", 120, 60))
"""Each unit's name, the time from which it is used, and its seconds."""


def time_unit(duration_s: float) -> tuple[str, float]:
    """Return the name and the seconds of the unit that suits a duration."""
    units = ((name, unit_s) for name, least_s, unit_s in TIME_UNITS if duration_s >= least_s)
    return next(units, ("s", 1))


def format_duration(duration_s: float) -> str:
    """Return a duration in the unit that suits it, such as "2.22 min" or "31.4 days"."""
    name, unit_s = time_unit(duration_s)
    return f"{rounded(duration_s / unit_s)} {name}"


def time_and_interval(duration: Duration) -> tuple[str, str]:
    """Return a training's median time and its interval, such as "2.22 min" and "1.97-2.51 min"."""
    median_s = duration.days * DAY_S
    name, unit_s = time_unit(median_s)
    interval = "-".join(rounded(days * DAY_S / unit_s) for days in duration.days_interval)
    return format_duration(median_s), f"{interval} {name}"


def days_range(duration: Duration) -> str:
    """Return the prediction interval of the days, such as "25.1-35.4"."""
    return "-".join(map(rounded, duration.days_interval))


def deadline_cell(duration: Duration) -> str:
    """Return whether the deadline is met at the median, with a chance that is never certain."""
    assert duration.deadline_days is not None
    percent = min(99, max(1, round(100 * duration.chance_within(duration.deadline_days))))
    return f"{'met' if duration.meets_deadline else 'missed'} {percent}%"


def duration_lines(duration: Duration) -> Iterator[Line]:
    """Yield the deadline, and what the time includes."""
    if duration.deadline_days:
        verdict, chance = deadline_cell(duration).split()
        text = f"job.days={duration.deadline_days:g} is {verdict} at the median"
        text += f", and the chance to finish in time is {chance}"
        _, latest = duration.days_interval
        if latest > duration.deadline_days:
            text += f". With a chance of {0.5 + INTERVAL / 2:.0%} it takes at most "
            text += format_duration(latest * DAY_S)
        yield "Deadline", text

    stops = duration.interruptions
    text = f"{duration.goodput:.1%} of the time trains"
    size, saving = format_bytes(stops.checkpoint_bytes), format_duration(stops.checkpoint_s)
    if duration.checkpoint_interval_s < duration.training_s:
        text += (
            f". A failure comes every {format_duration(stops.between_failures_s)} and takes "
            f"{format_duration(stops.restart_s)} to restart. A checkpoint of {size} takes "
            f"{saving}, and is best saved every {format_duration(duration.checkpoint_interval_s)}"
        )
    else:
        text += f". One checkpoint at the end is enough, and its {size} take {saving}"
    yield "Goodput", text


def assumed_lines(durations: Sequence[Duration]) -> Iterator[Line]:
    """Yield the settings behind the time that were not stated, if there are any."""
    assumed = [name for duration in durations for name in duration.interruptions.assumed]
    if assumed:
        settings = ", ".join(f"cluster.{name}" for name in dict.fromkeys(assumed))
        yield "Assumed", f"the time counts failures and checkpoints at the defaults of {settings}"


def fewest_sentence(fewest: Fewest) -> str:
    """Return the answer to `cluster.devices=min` on one cluster."""
    problem = fewest.best.problem
    job = problem.job
    goal = f"finishes within job.days={job.days:g} at the median" if job.days else "fits safely"
    text = f"{problem.cluster.label} is the fewest that {goal}"
    if fewest.has_baseline:
        text += ", of the counts on which your own layout is legal"
    if not fewest.is_complete:
        planned = counted(fewest.counts_planned, "count")
        text += f". The search stopped after {planned}, so a few devices less may also do"
    if fewest.best.host_bytes:
        text += f". It offloads {format_bytes(fewest.best.host_bytes)} to each node's host memory"
    if fewest.without_offload:
        text += f". With recipe.offload=none, the fewest is {fewest.without_offload:,}"
    if not fewest.has_own_batch:
        text += f". job.global_batch is not set, so it is that count's default, {job.global_batch}"
    return text
