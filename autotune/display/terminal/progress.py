"""Show progress on stderr: a line for each event, and on a terminal a bar for each trial."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

from autotune.display.terminal.console import new_console
from autotune.display.text.problem import describe_problem
from autotune.schema.comparable import speed_remark
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.run import Run, Step
from autotune.schema.units import format_bytes

LONGEST_MESSAGE = 300


class ConsoleObserver(Observer):
    """This observer prints each event as it happens, and each step too if `every_step` is set."""

    def __init__(self, *, every_step: bool) -> None:
        self._every_step = every_step
        self._console = new_console(stderr=True)
        self._tasks: dict[int, TaskID] = {}
        self._names: dict[int, str] = {}
        self._remarks: dict[int, str] = {}
        self.bars = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[latest]}", markup=False),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            # The driver shares the cores with the ranks that are being timed.
            refresh_per_second=4,
        )

    def note(self, message: str) -> None:
        self._console.print(f"note: {message}", style="yellow")

    def status(self, message: str) -> None:
        self._console.print(message)

    def trial_started(
        self, number: int, label: str, run: Run, prediction: Prediction | None
    ) -> None:
        name = f"trial {number}"
        remark = speed_remark(run.problem, run.recipe.technique)
        if prediction is None:
            name += " again"
        else:
            speed = f"{prediction.tokens_per_s_per_device:,.0f} tokens/s/device{remark}"
            peak = format_bytes(prediction.peak_bytes)
            self._console.print(f"{name}: {label}, predicted {speed} and peak {peak}", style="dim")
        self._names[number] = name
        self._remarks[number] = remark
        self._tasks[number] = self.bars.add_task(name, total=run.steps, latest="starting")

    def job_changed(self, number: int | None, message: str) -> None:
        if number is not None and number in self._tasks:
            self.bars.update(self._tasks[number], latest=message)
            message = f"{self._names[number]}: {message}"
        self._console.print(message, style="dim")

    def step_finished(self, number: int, step: Step) -> None:
        latest = f"step {step.number}"
        if step.loss is not None:
            latest += f", loss {step.loss:.3f}"
        self.bars.update(self._tasks[number], completed=step.number, latest=latest)
        if self._every_step:
            self._console.print(str(step))

    def trial_finished(self, number: int, outcome: Outcome) -> None:
        self.bars.remove_task(self._tasks.pop(number))
        start = f"{self._names.pop(number)}: {outcome.status}"
        remark = self._remarks.pop(number)
        if outcome.figures:
            reason = f". {outcome.message}" if outcome.status == "pruned" else ""
            figures = f"{outcome.figures.evidence} {outcome.figures}"
            self._console.print(f"{start}{remark}, {figures}{reason}")
        else:
            self._console.print(f"{start}, {_first_line(outcome.message)}", style="red")


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:LONGEST_MESSAGE]


@contextmanager
def console_observer(problem: Problem, *, every_step: bool = False) -> Iterator[Observer]:
    """Print the problem, and yield an observer whose bars are live until the block ends."""
    observer = ConsoleObserver(every_step=every_step)
    observer.status(f"{describe_problem(problem)}.")
    live_bars = observer.bars if sys.stderr.isatty() else nullcontext()
    # Standard output is for results alone, whatever a library prints during the trials.
    with redirect_stdout(sys.stderr), live_bars:
        yield observer
