"""The steps in a training log: torchtitan's, Megatron's, DeepSpeed's, JSON lines, or the user's own pattern."""

import json
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from autotune.schema.logs import BYTES_BY_ALLOCATED, BYTES_BY_PEAK, CHECKED_FIGURES, NAMES, compiled
from autotune.schema.run import Run, Step

JSON_LINE = re.compile(r'\{\s*"autotune"\s*:\s*(\{[^{}]*\})')
NUMBER = r"(?:[\d.,]+(?:[eE][+-]?\d+)?|nan|NAN|-?inf|-?INF)"
LONGEST_LINE = 2**14  # characters; a longer one is read in parts
SPARE_STEPS = (
    100  # a log is read for so many steps beyond the run's, since its ranks need not print in order
)

Reading = dict[str, float]


@dataclass(frozen=True)
class LogFormat:
    pattern: re.Pattern[str]
    hints: tuple[str, ...] = (
        "",
    )  # a text with none of these cannot match, which is far quicker to see
    unlogged_steps: int = 0  # before its first line

    def may_match(self, text: str) -> bool:
        return any(hint in text for hint in self.hints)

    def readings(self, line: str) -> list[Reading]:
        """Ranks that print at once may share a line."""
        if not self.may_match(line):
            return []
        if self.pattern is not JSON_LINE:
            return [_numbers(found.groupdict()) for found in self.pattern.finditer(line)]
        with suppress(ValueError):
            return [_json_reading(json.loads(text)) for text in JSON_LINE.findall(line)]
        return []


TORCHTITAN = (
    rf"(?<!validate )step:\s*(?P<step>\d+)\s+loss:\s*(?P<loss>-?{NUMBER})(?:\s+grad_norm:\s*(?P<grad_norm>{NUMBER}))?"
    r".*?memory:\s*(?P<peak_gib>[\d.]+)GiB.*?tps:\s*(?P<tokens_per_s_per_device>[\d,]+)"
)
MEGATRON = (
    r"iteration\s+(?P<step>\d+)/\s*\d+ \|.*?elapsed time per iteration \(ms\): (?P<step_time_ms>[\d.]+)"
    rf"(?:.*?global batch size:\s*(?P<global_batch>\d+))?(?:.*?lm loss: (?P<loss>{NUMBER}))?"
    rf"(?:.*?grad norm: (?P<grad_norm>{NUMBER}))?"
    r"|\(after \d+ iterations\) memory \(MB\).*?max reserved: (?P<peak_mib>[\d.]+)"
)
DEEPSPEED = (  # its GB are GiB
    rf"global_step=(?P<step>\d+),.*?CurrSamplesPerSec=(?P<samples_per_s>{NUMBER}),"
    r".*?MaxMemAllocated=(?P<allocated_gib>[\d.]+)GB"
)
DEEPSPEED_PIPELINE = (
    rf"steps: (?P<step>\d+) loss: (?P<loss>{NUMBER}) .*?iter time \(s\): (?P<step_time_s>[\d.]+)"
)
FORMATS = (
    LogFormat(JSON_LINE, ('"autotune"',)),
    LogFormat(re.compile(TORCHTITAN), ("tps:",)),
    LogFormat(re.compile(MEGATRON), ("elapsed time per iteration", "memory (MB)")),
    LogFormat(re.compile(DEEPSPEED), ("CurrSamplesPerSec",), unlogged_steps=2),
    LogFormat(re.compile(DEEPSPEED_PIPELINE), ("iter time (s)",)),
)


class LoggedSteps:
    """The first format that gives a time is the log's. Of ranks that print the same step, the slowest counts."""

    def __init__(self, run: Run, pattern: str | None, known_figures: Collection[str] = ()) -> None:
        """`known_figures` are those of CHECKED_FIGURES that the script gave as numbers in its other runs."""
        self._run, self._known_figures = run, known_figures
        self._formats = (LogFormat(compiled(pattern)),) if pattern else FORMATS
        self._by_number: dict[float, Reading] = {}
        self.reserved_bytes = self.allocated_bytes = 0
        self.global_batch: int | None = None

    def read(self, text: str) -> str | None:
        """Take the next whole lines. If they have a new step of the run, return the text after the last such."""
        formats = [log_format for log_format in self._formats if log_format.may_match(text)]
        if not formats:
            return None
        lines, after_last_step = text.split("\n"), None
        for index, line in enumerate(lines):
            known = len(self._by_number)
            if known > self._run.steps + SPARE_STEPS:
                break
            for start in range(0, len(line), LONGEST_LINE):
                self._read_line(line[start : start + LONGEST_LINE], formats)
            if known < min(len(self._by_number), self._run.steps):
                after_last_step = index + 1
        return None if after_last_step is None else "\n".join(lines[after_last_step:])

    def _read_line(self, line: str, formats: list[LogFormat]) -> None:
        found = [
            (each, reading)
            for each in formats
            if each in self._formats
            for reading in each.readings(line)
        ]
        for each, reading in found:
            self.reserved_bytes = max(self.reserved_bytes, _bytes(reading, BYTES_BY_PEAK))
            self.allocated_bytes = max(self.allocated_bytes, _bytes(reading, BYTES_BY_ALLOCATED))
            if _is_positive(batch := reading.get("global_batch", 0)):
                self.global_batch = round(batch)
            if (time_s := self._time_s(reading)) and each in self._formats:
                self._formats = (each,)
                self._add(reading | {"step_time_s": time_s})

    def _add(self, reading: Reading) -> None:
        number = reading.get("step", len(self._by_number))
        earlier = self._by_number.get(number, reading)
        slowest_s = max(earlier["step_time_s"], reading["step_time_s"])
        diverged = {
            name: reading[name]
            for name in CHECKED_FIGURES
            if not math.isfinite(reading.get(name, 0))
        }
        self._by_number[number] = reading | earlier | diverged | {"step_time_s": slowest_s}

    @property
    def steps(self) -> list[Step]:
        """Those that the run asks for. They count from 1, even if the script resumed a checkpoint."""
        run, first = self._run, self._formats[0].unlogged_steps + 1
        return [
            Step(
                number=number,
                loss=_finite(reading.get("loss")),
                grad_norm=_finite(reading.get("grad_norm")),
                time_s=reading["step_time_s"],
                warmup=number <= run.warmup_steps,
                peak_bytes=self.reserved_bytes or self.allocated_bytes,
            )
            for number, reading in zip(
                range(first, run.steps + 1), self._by_number.values(), strict=False
            )
        ]

    @property
    def divergence(self) -> str:
        """Why the run is unsound, or else "". A run may recover from an overflow, so only its last step counts."""
        if self._ends_non_finite("loss"):
            return "The loss is not finite."
        return "The gradient norm is not finite." if self._ends_non_finite("grad_norm") else ""

    @property
    def null_figures(self) -> tuple[str, ...]:
        """The figures that the last step gave as null, and no rank as a number."""
        last = self._last_reading
        return tuple(
            name
            for name in self._checked_figures
            if _null_marker(name) in last and name not in last
        )

    @property
    def _checked_figures(self) -> tuple[str, ...]:
        """An fp16 run's gradients overflow while it lowers its loss scale, which can outlast a trial."""
        return ("loss",) if self._run.recipe.precision == "fp16" else CHECKED_FIGURES

    @property
    def _last_reading(self) -> Reading:
        readings = list(self._by_number.values())[: len(self.steps)]
        return readings[-1] if readings else {}

    def _ends_non_finite(self, name: str) -> bool:
        """JSON has no NaN, so many writers put null for it. A script that never has the figure may do the same."""
        if name in self.null_figures:
            return name in self._known_figures or any(
                name in reading for reading in self._by_number.values()
            )
        return name in self._checked_figures and not math.isfinite(self._last_reading.get(name, 0))

    def _time_s(self, reading: Reading) -> float | None:
        job, devices = self._run.problem.job, self._run.problem.cluster.devices
        work = {
            "tokens_per_s": job.tokens_per_step,
            "tokens_per_s_per_device": job.tokens_per_step / devices,
            "samples_per_s": job.global_batch,
        }
        times_s = [reading.get("step_time_s", 0), reading.get("step_time_ms", 0) / 1000]
        times_s += [amount / reading[rate] for rate, amount in work.items() if reading.get(rate)]
        return next(filter(_is_positive, times_s), None)


def _json_reading(figures: Mapping[str, object]) -> Reading:
    nulls = {
        _null_marker(name): 1.0
        for name in CHECKED_FIGURES
        if name in figures and figures[name] is None
    }
    return _numbers(figures) | nulls


def _null_marker(name: str) -> str:
    return f"{name} is null"


def _numbers(texts: Mapping[str, object]) -> Reading:
    reading = {}
    for name in texts.keys() & {*NAMES}:
        with suppress(ValueError):
            reading[name] = float(
                re.sub(r",(?=\d{3}\b)", "", str(texts[name]))
            )  # 6,512, but not 0,5
    return reading


def _bytes(reading: Reading, bytes_by_name: Mapping[str, int]) -> int:
    sizes = (reading.get(name, 0) * unit for name, unit in bytes_by_name.items())
    return round(max(filter(_is_positive, sizes), default=0))


def _is_positive(figure: float) -> bool:
    return 0 < figure < 2**53


def _finite(figure: float | None) -> float | None:
    return figure if figure is not None and math.isfinite(figure) else None
