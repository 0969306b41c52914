"""Print a dry run: the first trials of a sweep, and how long the sweep should take."""

import math

from autotune.display.terminal.console import new_console, print_line
from autotune.frameworks.vocabulary import fields_in_words, trial_in_words
from autotune.schema.request import Request
from autotune.schema.units import counted, format_bytes, format_seconds
from autotune.tuning.dry_run import DryRun


def print_dry_run(request: Request, result: DryRun) -> None:
    """Print the result of `autotune sweep --dry-run`."""
    console = new_console()
    for number, (candidate, command) in enumerate(result.first):
        label = trial_in_words(request, candidate.problem.model, candidate.recipe)
        step = format_seconds(candidate.prediction.step_time_s)
        peak = format_bytes(candidate.prediction.peak_bytes)
        comment = f"# trial {number}: {label}, predicted step {step} and peak {peak}"
        if command:
            console.print(comment, style="dim")
            console.print(str(command))
        else:
            console.print(comment)
    console.print()

    fields = fields_in_words(request.problem, result.searched) or "nothing"
    print_line(console, "Searched", f"{fields}: {counted(result.recipes, 'legal recipe')}")
    if result.minutes is not None:
        duration = (
            f"about {counted(math.ceil(result.minutes), 'minute')} "
            f"for {counted(result.trials, 'full trial')} and {counted(result.repeats, 'repeat')}, "
            f"if each run takes {result.start_s} s to start"
        )
        if request.launcher.is_queued:
            duration += ", beside the waits in the queue"
        print_line(console, "Time", duration)
    if result.spending:
        print_line(console, "GPU-hours", result.spending.describe(request))
    caveat = "Each result steers the trials after it, and the search may stop sooner"
    print_line(console, "", f"nothing was run. {caveat}")
