"""Print a calibration: each measured figure beside the catalogue's, and what lags behind."""

import shlex

from rich.table import Table

from autotune.display.terminal.console import (
    autotune_command,
    new_console,
    new_table,
    print_line,
    print_lines,
    print_next,
    print_table,
)
from autotune.display.text.lines import under_heading
from autotune.schema.units import rounded
from autotune.tuning.calibrate import Calibrated


def print_calibration(result: Calibrated) -> None:
    """Print the result of `autotune calibrate`."""
    console = new_console()
    cluster = result.catalogue
    print_table(console, _comparisons_table(result))
    devices = f"{cluster.devices} x {result.device_name}"
    print_line(console, "Measured", f"on each of {devices}, all busy at once")
    expected = f"what the prior expected of the same work on {cluster.device}"
    print_line(console, "Catalogue", expected)
    print_line(console, "Fitted", " ".join(f"{key}={rate:g}" for key, rate in result.rates.items()))

    if result.slow:
        print_lines(console, under_heading("Slow", result.slow), "red")
    elif cluster.devices > 1:
        print_line(console, "Slow", "no device or link lags behind its peers")
    if result.failed:
        print_lines(console, under_heading("Not timed", result.failed), "red")
        advice = "To rule a format out, take it off `formats`."
        print_line(console, "", f"Such work keeps the catalogue's rate. {advice}")

    written = str(result.out)
    if cluster.devices > 1:
        written += f", with cluster.devices_per_node={cluster.devices_per_node}"
    print_line(console, "Wrote", written)
    override = shlex.quote(f"cluster={result.out}")
    print_next(console, [("", f"{autotune_command()} plan model=tiny {override}")])


def _comparisons_table(result: Calibrated) -> Table:
    table = new_table("work", "size", "measured", "catalogue", "", "ratio", text=["work", ""])
    previous_work = None
    for comparison in result.comparisons:
        table.add_row(
            "" if comparison.work == previous_work else comparison.work,
            comparison.case,
            rounded(comparison.measured),
            rounded(comparison.catalogue),
            comparison.unit,
            f"{comparison.measured / comparison.catalogue:.2f}",
        )
        previous_work = comparison.work
    return table
