"""`autotune sweep --dry-run`."""

import json
import math

from autotune.display.terminal.console import plain_console
from autotune.display.terminal.estimates import print_line
from autotune.display.terminal.progress import console_observer
from autotune.schema.request import Request
from autotune.schema.units import counted, format_bytes, format_seconds
from autotune.tuning.dry_run import dry_run


def print_dry_run(request: Request, *, as_json: bool) -> None:
    with console_observer(request.problem) as observer:
        result = dry_run(request, observer)
    console = plain_console(stderr=False)
    if as_json:
        print(json.dumps(result.to_json(), indent=2))
        return
    for number, (candidate, command) in enumerate(result.first):
        label, prediction = (
            request.label(candidate.problem.model, candidate.recipe),
            candidate.prediction,
        )
        predicted = f"step {format_seconds(prediction.step_time_s)} and peak {format_bytes(prediction.peak_bytes)}"
        console.print(
            f"# trial {number}: {label}, predicted {predicted}", style="dim" if command else None
        )
        if command:
            console.print(str(command))
    console.print()
    print_line(
        console,
        "Searched",
        f"{', '.join(result.searched) or 'nothing'}: {counted(result.recipes, 'legal recipe')}",
    )
    if result.minutes is not None:
        print_line(
            console,
            "Time",
            f"about {counted(math.ceil(result.minutes), 'minute')} for {counted(result.trials, 'full trial')} and "
            f"{counted(result.repeats, 'repeat')}, if each run takes {result.start_s} s to start",
        )
    print_line(
        console,
        "",
        "nothing was run. Each result steers the trials after it, and the search may stop sooner",
    )
