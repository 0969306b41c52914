"""What the benchmark scripts share: their argument parser, Markdown tables, and running a trial."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from resource import struct_rusage
from typing import TYPE_CHECKING

from autotune.schema.outcome import Figures, Outcome
from autotune.schema.run import Run

if TYPE_CHECKING:  # Ray must not be imported before its environment is set
    from autotune.tuning.runners.ray.pool import Pool

TRIAL_TIMEOUT_S = 900


def new_parser(docstring: str) -> argparse.ArgumentParser:
    """Return a parser whose --help shows the script's docstring as it is laid out."""
    return argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    """Print the first two lines of a Markdown table."""
    print_row(*cells)
    print("|" + "---|" * len(cells))


def run_trial(pool: "Pool", run: Run) -> Outcome:
    """Run one trial on the pool, and return its outcome."""
    pool.submit(0, run, TRIAL_TIMEOUT_S)
    *_, (_, outcome) = pool.updates()
    assert isinstance(outcome, Outcome), outcome
    return outcome


def figures_of(outcome: Outcome) -> Figures:
    """Return the figures of a trial, which must have finished."""
    assert outcome.figures, outcome.traceback or outcome.message
    return outcome.figures


def measure(pool: "Pool", run: Run) -> Figures:
    """Run one trial, which must finish, and return its figures."""
    return figures_of(run_trial(pool, run))


def resources_used_by(arguments: Sequence[object]) -> struct_rusage:
    """Run an `autotune` command in a new process, and return the CPU time and memory it used."""
    command = [sys.executable, "-m", "autotune", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, status
    return usage
