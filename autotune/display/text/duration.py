"""Put a training's days, its deadline and the fewest devices into words."""

from collections.abc import Iterator, Sequence

from autotune.display.text.lines import Line
from autotune.planning.duration import Duration
from autotune.planning.fewest_devices import Fewest
from autotune.planning.goodput import HOUR_S
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.units import counted, format_bytes, rounded

TIME_UNITS = (("days", 72 * HOUR_S, 24 * HOUR_S), ("h", 2 * HOUR_S, HOUR_S), ("min", 120, 60))
"""Each unit's name, the time from which it is used, and its seconds."""


def days_range(duration: Duration) -> str:
    """Return the prediction interval of the days, such as "25.1-35.4"."""
    return "-".join(map(rounded, duration.days_interval))


def deadline_cell(duration: Duration) -> str:
    """Return whether the deadline is met at the median, with a chance that is never certain."""
    assert duration.deadline_days is not None
    percent = min(99, max(1, round(100 * duration.chance_within(duration.deadline_days))))
    return f"{'met' if duration.meets_deadline else 'missed'} {percent}%"


def duration_lines(duration: Duration) -> Iterator[Line]:
    """Yield the deadline, and what the days include."""
    if duration.deadline_days:
        verdict, chance = deadline_cell(duration).split()
        text = f"job.days={duration.deadline_days:g} is {verdict} at the median"
        text += f", and the chance to finish in time is {chance}"
        _, latest = duration.days_interval
        if latest > duration.deadline_days:
            text += f". With a chance of {0.5 + INTERVAL / 2:.0%} it takes {rounded(latest)} days"
            text += " or fewer"
        yield "Deadline", text

    stops = duration.interruptions
    text = (
        f"{duration.goodput:.1%} of the time trains. A failure comes every "
        f"{_time(stops.between_failures_s)} and takes {_time(stops.restart_s)} to restart. "
        f"A checkpoint of {format_bytes(stops.checkpoint_bytes)} takes {_time(stops.checkpoint_s)}"
    )
    if duration.checkpoint_interval_s < duration.training_s:
        text += f", and is best saved every {_time(duration.checkpoint_interval_s)}"
    else:
        text += ", and one at the end is enough"
    yield "Goodput", text


def assumed_lines(durations: Sequence[Duration]) -> Iterator[Line]:
    """Yield the settings behind the days that were not stated, if there are any."""
    assumed = [name for duration in durations for name in duration.interruptions.assumed]
    if assumed:
        settings = ", ".join(f"cluster.{name}" for name in dict.fromkeys(assumed))
        yield "Assumed", f"the days count failures and checkpoints at the defaults of {settings}"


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


def _time(duration_s: float) -> str:
    for name, least_s, unit_s in TIME_UNITS:
        if duration_s >= least_s:
            return f"{rounded(duration_s / unit_s)} {name}"
    return f"{rounded(duration_s)} s"
