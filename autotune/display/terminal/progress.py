"""Progress on stderr: a line for each event, and on a terminal a live bar for each running trial."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

from autotune.display.terminal.console import describe, plain_console
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.run import Run, Step
from autotune.schema.units import format_bytes


class ConsoleObserver(Observer):
    def __init__(self, *, every_step: bool) -> None:
        self._every_step = every_step
        self._console = plain_console(stderr=True)
        self._tasks: dict[int, TaskID] = {}
        self._names: dict[int, str] = {}
        self.bars = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[latest]}", markup=False),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,  # the driver shares the cores with the ranks that are being timed
        )

    def note(self, message: str) -> None:
        self._console.print(f"note: {message}", style="yellow")

    def status(self, message: str) -> None:
        self._console.print(message)

    def trial_started(
        self, number: int, label: str, run: Run, prediction: Prediction | None
    ) -> None:
        self._names[number] = f"trial {number}" + " again" * (prediction is None)
        if prediction is not None:
            self._console.print(
                f"trial {number}: {label}, predicted {prediction.tokens_per_s_per_device:,.0f} tokens/s/device "
                f"and peak {format_bytes(prediction.peak_bytes)}",
                style="dim",
            )
        self._tasks[number] = self.bars.add_task(
            self._names[number], total=run.steps, latest="starting"
        )

    def step_finished(self, number: int, step: Step) -> None:
        latest = f"step {step.number}" + ("" if step.loss is None else f", loss {step.loss:.3f}")
        self.bars.update(self._tasks[number], completed=step.number, latest=latest)
        if self._every_step:
            self._console.print(str(step))

    def trial_finished(self, number: int, outcome: Outcome) -> None:
        self.bars.remove_task(self._tasks.pop(number))
        start = f"{self._names.pop(number)}: {outcome.status}"
        if outcome.figures:
            self._console.print(f"{start}, {outcome.figures.evidence} {outcome.figures}")
        else:
            self._console.print(f"{start}, {first_line(outcome.message)}", style="red")


def first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:300]


@contextmanager
def console_observer(problem: Problem, *, every_step: bool = False) -> Iterator[Observer]:
    observer = ConsoleObserver(every_step=every_step)
    observer.status(f"{describe(problem)}.")
    # Standard output is for results alone, whatever a library prints during the trials.
    with redirect_stdout(sys.stderr), observer.bars if sys.stderr.isatty() else nullcontext():
        yield observer
