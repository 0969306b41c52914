"""Read the steps in a training log: as JSON lines, in a framework's format, or by a pattern."""

import json
import math
import re
from collections.abc import Collection, Mapping

from autotune.frameworks import TARGET_NAMES
from autotune.frameworks.log_format import LogFormat, LogReading, numbers_in
from autotune.frameworks.targets import target_named
from autotune.frameworks.transformers.progress_bar import TrainingBar
from autotune.schema.logs import BYTES_BY_ALLOCATED, BYTES_BY_PEAK, CHECKED_FIGURES, compiled
from autotune.schema.run import Run, Step

LONGEST_LINE = 2**14  # characters; a longer one is read in parts
# A log is read for this many steps beyond the run's, since its ranks need not print in order.
SPARE_STEPS = 100


class JsonLogFormat(LogFormat):
    """The one group of this format's pattern is a JSON object, whose keys name the figures."""

    def readings(self, line: str) -> list[LogReading]:
        try:
            return [_json_reading(json.loads(text)) for text in self.pattern.findall(line)]
        except ValueError:
            return []


JSON_LINES = JsonLogFormat(
    re.compile(r'\{\s*"autotune"\s*:\s*(\{[^{}]*\})'), markers=('"autotune"',)
)


def known_formats() -> list[LogFormat]:
    """Return the formats that need no `trainer.pattern`. A script may log in any framework's."""
    formats: list[LogFormat] = [JSON_LINES]
    for name in TARGET_NAMES:
        formats += target_named(name).log_formats
    return formats


class LoggedSteps:
    """This collects a run's steps from its log.

    The first format that gives a step's time becomes the log's only one. If several ranks print the
    same step, the slowest counts. The Trainer's progress bar gives the steps until a format does.
    """

    def __init__(self, run: Run, pattern: str | None, known_figures: Collection[str] = ()) -> None:
        """`known_figures` are the `CHECKED_FIGURES` that the script gave in its other runs."""
        self._run, self._known_figures = run, known_figures
        self._formats = [LogFormat(compiled(pattern))] if pattern else known_formats()
        self._readings_by_step: dict[float, LogReading] = {}
        self._bar = None if pattern else TrainingBar(run.steps)
        self.reserved_bytes = self.allocated_bytes = 0
        self.global_batch: int | None = None

    def read(self, text: str) -> str | None:
        """Read the next whole lines. Return the text after their last new step, if any."""
        formats = [log_format for log_format in self._formats if log_format.may_match(text)]
        if not formats and not (self._bar and self._bar.may_match(text)):
            return None
        lines, after_last_step = text.split("\n"), None
        for index, line in enumerate(lines):
            steps_before = len(self._readings_by_step)
            if steps_before > self._run.steps + SPARE_STEPS:
                break
            for start in range(0, len(line), LONGEST_LINE):
                self._read_line(line[start : start + LONGEST_LINE], formats)
            self._read_bar(line[:LONGEST_LINE])
            if steps_before < min(len(self._readings_by_step), self._run.steps):
                after_last_step = index + 1
        return None if after_last_step is None else "\n".join(lines[after_last_step:])

    def _read_bar(self, line: str) -> None:
        if self._bar and self._bar.may_match(line):
            self._bar.read(line)
            self._readings_by_step = {step["step"]: step for step in self._bar.steps}

    def _read_line(self, line: str, formats: list[LogFormat]) -> None:
        # A format that loses to another on this very line still gives its memory and batch size.
        candidates = [log_format for log_format in formats if log_format in self._formats]
        for log_format in candidates:
            if log_format.may_match(line):
                for reading in log_format.readings(line):
                    self._take(reading, log_format)

    def _take(self, reading: LogReading, log_format: LogFormat) -> None:
        self.reserved_bytes = max(self.reserved_bytes, _bytes(reading, BYTES_BY_PEAK))
        self.allocated_bytes = max(self.allocated_bytes, _bytes(reading, BYTES_BY_ALLOCATED))
        if _is_positive(reading.get("global_batch", 0)):
            self.global_batch = round(reading["global_batch"])
        time_s = self._time_s(reading)
        if time_s and log_format in self._formats:
            self._formats = [log_format]
            if self._bar:
                self._bar, self._readings_by_step = None, {}
            self._add_step(reading | {"step_time_s": time_s})

    def _add_step(self, reading: LogReading) -> None:
        """Add a step, or merge it with another rank's. A figure that is not finite always stays."""
        number = reading.get("step", len(self._readings_by_step))
        earlier = self._readings_by_step.get(number, reading)
        merged = reading | earlier
        merged["step_time_s"] = max(earlier["step_time_s"], reading["step_time_s"])
        for name in CHECKED_FIGURES:
            if not math.isfinite(reading.get(name, 0)):
                merged[name] = reading[name]
        self._readings_by_step[number] = merged

    @property
    def steps(self) -> list[Step]:
        """The steps that the run asked for. They count from 1, even after a resumed checkpoint."""
        numbers = range(self._formats[0].unlogged_steps + 1, self._run.steps + 1)
        return [
            Step(
                number=number,
                loss=_finite(reading.get("loss")),
                grad_norm=_finite(reading.get("grad_norm")),
                time_s=reading["step_time_s"],
                warmup=number <= self._run.warmup_steps,
                peak_bytes=self.reserved_bytes or self.allocated_bytes,
            )
            for number, reading in zip(numbers, self._readings_by_step.values(), strict=False)
        ]

    @property
    def divergence(self) -> str:
        """Why the run has diverged, or else "".

        A run may recover from an overflow, so only its last step counts.
        """
        if self._ends_non_finite("loss"):
            return "The loss is not finite."
        if self._ends_non_finite("grad_norm"):
            return "The gradient norm is not finite."
        return ""

    @property
    def null_figures(self) -> tuple[str, ...]:
        """The figures that the last step gave as null, and that no rank gave as a number."""
        last = self._last_reading
        return tuple(
            name
            for name in self._checked_figures
            if _null_marker(name) in last and name not in last
        )

    @property
    def _checked_figures(self) -> tuple[str, ...]:
        # In fp16, gradients overflow while the loss scale falls, which can outlast a trial.
        return ("loss",) if self._run.recipe.precision == "fp16" else CHECKED_FIGURES

    @property
    def _last_reading(self) -> LogReading:
        readings = list(self._readings_by_step.values())[: len(self.steps)]
        return readings[-1] if readings else {}

    def _ends_non_finite(self, name: str) -> bool:
        if name in self.null_figures:
            # JSON has no NaN, so many writers put null for it. But so does a script that never
            # has the figure.
            readings = self._readings_by_step.values()
            return name in self._known_figures or any(name in reading for reading in readings)
        return name in self._checked_figures and not math.isfinite(self._last_reading.get(name, 0))

    def _time_s(self, reading: LogReading) -> float | None:
        """Return the step's time, from the first figure that gives it."""
        job, devices = self._run.problem.job, self._run.problem.cluster.devices
        work_by_rate = {
            "tokens_per_s": job.tokens_per_step,
            "tokens_per_s_per_device": job.tokens_per_step / devices,
            "samples_per_s": job.global_batch,
        }
        times_s = [reading.get("step_time_s", 0), reading.get("step_time_ms", 0) / 1000]
        for rate, work in work_by_rate.items():
            if reading.get(rate):
                times_s.append(work / reading[rate])
        return next(filter(_is_positive, times_s), None)


def _json_reading(figures: Mapping[str, object]) -> LogReading:
    reading = numbers_in(figures)
    for name in CHECKED_FIGURES:
        if name in figures and figures[name] is None:
            reading[_null_marker(name)] = 1.0
    return reading


def _null_marker(name: str) -> str:
    return f"{name} is null"


def _bytes(reading: LogReading, bytes_by_name: Mapping[str, int]) -> int:
    sizes = (reading.get(name, 0) * unit for name, unit in bytes_by_name.items())
    return round(max(filter(_is_positive, sizes), default=0))


def _is_positive(figure: float) -> bool:
    """Return whether the figure is above zero, and small enough to round exactly."""
    return 0 < figure < 2**53


def _finite(figure: float | None) -> float | None:
    return figure if figure is not None and math.isfinite(figure) else None
