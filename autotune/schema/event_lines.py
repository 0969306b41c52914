"""A trainer that no driver listens to prints each event as a line, and its log is read later."""

import json
import re
from contextlib import suppress
from dataclasses import asdict

from autotune.schema.run import Event, Failure, Probe, Started, Step

KEY = "autotune_event"
KINDS = {kind.__name__: kind for kind in (Started, Step, Probe, Failure)}
LINE = re.compile(rf'\{{"{KEY}": .*\}}')  # A launcher may put its own words before it.


def event_line(event: Event) -> str:
    """Return the event as one line of JSON."""
    return json.dumps({KEY: type(event).__name__, **asdict(event)})


def events_in(text: str) -> list[Event]:
    """Return the events in whole lines of a log. A line that another rank cut into is skipped."""
    events: list[Event] = []
    for line in LINE.findall(text):
        with suppress(ValueError, KeyError, TypeError):
            fields = json.loads(line)
            events.append(KINDS[fields.pop(KEY)](**fields))
    return events
