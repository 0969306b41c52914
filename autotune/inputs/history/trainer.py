"""The Hugging Face Trainer logs little but its speed, so most of its run must be given."""

import json
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from autotune.inputs.files import read_log
from autotune.inputs.history.records import Columns, ReadRun, RecordReader, RunRecord, Subject
from autotune.inputs.tables.run_row import RunRow
from autotune.schema.errors import BadInput
from autotune.schema.units import MIB

Figures = Mapping[str, float]
"""The Trainer's metrics, by its own names."""

# An output folder is read from the first of these that it has.
RESULT_FILES = ("trainer_state.json", "all_results.json", "train_results.json")
MAX_RESULT_BYTES = 64 * MIB
SAMPLE_RATE, STEP_RATE = "train_samples_per_second", "train_steps_per_second"
MICRO_BATCH, GLOBAL_BATCH = "Instantaneous batch size per device", "Total train batch size"
ACCUMULATION = "Gradient Accumulation steps"
# With skip_memory_metrics=false, these add up to the peak of the allocated memory.
PEAK_PARTS = (
    "before_init_mem_gpu",
    "init_mem_gpu_alloc_delta",
    "train_mem_gpu_alloc_delta",
    "train_mem_gpu_peaked_delta",
)
# A figure is in a dict that the Trainer prints, or in a line such as "  train_runtime = 12.5".
FIGURE = re.compile(
    rf"({SAMPLE_RATE}|{STEP_RATE}|{MICRO_BATCH}|{GLOBAL_BATCH}|{ACCUMULATION})"
    r"(?:': '?|(?: \([^)\n]*\))? += +)(\d[\d,]{0,12}?\d?(?:\.\d+)?(?:e[+-]\d{1,2})?)(?=[\s'}]|, )"
)
RATE_ROUNDING = 0.0005  # The Trainer rounds its rates to three decimals.
LEAST_PRECISE_RATE = 0.1
# An epoch's last batch may be short, so the rates can imply a batch that is smaller by this share.
SHORT_BATCH_SHARE = 0.1
WHOLE_RUN_NOTE = "Its speed is the mean of the whole run, with any warm-up, evaluation and saving."


def logged_figures(text: str) -> Figures:
    """Return the last value of each of the Trainer's figures in a log."""
    return {name: float(value.replace(",", "")) for name, value in FIGURE.findall(text + "\n")}


def read_result_run(path: Path, reader: RecordReader) -> ReadRun:
    """Return the run in one of RESULT_FILES, with notes on what was assumed."""
    try:
        document = json.loads(read_log(path, MAX_RESULT_BYTES))
    except OSError as error:
        raise BadInput(f"It cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"It is not valid JSON: {error}.") from error
    listed = document.get("log_history") if isinstance(document, dict) else None
    entries = [_numbers_in(entry) for entry in listed] if isinstance(listed, list) else []
    figures = _numbers_in(document)
    for entry in entries:
        figures |= entry
    clock = [
        (entry["step"], entry["train_runtime"])
        for entry in entries
        if entry.keys() >= {"step", "train_runtime", "loss"}
    ]
    step_time_s = median_step_s(clock)
    if not step_time_s and not figures.get(SAMPLE_RATE):
        raise BadInput(
            f"It has no {SAMPLE_RATE}. Name the {RESULT_FILES[0]} or the {RESULT_FILES[1]} of a "
            "Hugging Face Trainer that has finished, or its log."
        )
    if "train_batch_size" in figures:
        figures[MICRO_BATCH] = figures["train_batch_size"]

    record = trainer_record(figures, reader.subject)
    record.columns["step_time_s"] = step_time_s
    return with_summary(reader.row_of(record), figures, record), record.notes


def trainer_record(figures: Figures, subject: Subject) -> RunRecord:
    """Return the batch sizes and the number of devices, as far as the figures show them."""
    global_batch = figures.get(GLOBAL_BATCH) or implied_batch(figures, subject)
    micro_batch, steps = figures.get(MICRO_BATCH), figures.get(ACCUMULATION)
    columns: Columns = {"global_batch": global_batch, "micro_batch": micro_batch}
    if global_batch and micro_batch and steps:
        baseline = subject.baseline
        replica_devices = baseline.tp * baseline.cp if baseline else 1
        columns["devices"] = replica_devices * global_batch / (micro_batch * steps)
    return RunRecord(columns=columns)


def implied_batch(figures: Figures, subject: Subject, multiple: int = 1) -> int | None:
    """Return the global batch that the two rates imply. It is the subject's, if that can be."""
    samples, steps = figures.get(SAMPLE_RATE), figures.get(STEP_RATE)
    if not samples or not steps:
        return None
    implied = samples / steps
    own: int | None = subject.common(["global_batch"]).get("global_batch")
    rounding = RATE_ROUNDING / steps + RATE_ROUNDING / samples
    lowest, highest = 1 - SHORT_BATCH_SHARE - rounding, 1 + rounding
    if own and own % multiple == 0 and lowest <= implied / own <= highest:
        return own
    return multiple * max(1, round(implied / multiple))


def median_step_s(clock: Sequence[tuple[float, float]]) -> float | None:
    """Return a step's time after the warm-up, from some steps' numbers and the seconds at each."""
    times_s = [
        (end_s - start_s) / (last - first)
        for (first, start_s), (last, end_s) in pairwise(clock)
        if last > first and end_s > start_s
    ]
    return statistics.median(times_s[len(times_s) // 2 :]) if times_s else None


def with_summary(row: RunRow, figures: Figures, record: RunRecord) -> RunRow:
    """Return the row with the speed and the peak of the Trainer's summary, where it has none."""
    if not row.has_peak and all(name in figures for name in PEAK_PARTS):
        row = replace(row, allocated_bytes=sum(figures[name] for name in PEAK_PARTS))
    samples, steps = figures.get(SAMPLE_RATE), figures.get(STEP_RATE, 0)
    if row.tokens_per_s_per_device or not samples:
        return row
    record.notes.append(WHOLE_RUN_NOTE)
    step_s = 1 / steps if steps >= LEAST_PRECISE_RATE else row.problem.job.global_batch / samples
    return replace(row, tokens_per_s_per_device=row.problem.tokens_per_s_per_device(step_s))


def _numbers_in(values: object) -> dict[str, float]:
    """Return the values of a mapping that are numbers, and not negative."""
    if not isinstance(values, dict):
        return {}
    return {
        name: float(value)
        for name, value in values.items()
        if isinstance(value, int | float) and 0 <= value < 2**53
    }
