"""Read a training's log as one run: the settings that it printed, its steps and how it ended."""

import os
import re
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Literal

from autotune.frameworks.transformers.progress_bar import TrainingBar
from autotune.inputs.files import read_log
from autotune.inputs.history.megatron import START_LINE, has_settled_peak, megatron_record
from autotune.inputs.history.records import ReadRun, RecordReader, RunRecord
from autotune.inputs.history.torchtitan import torchtitan_record
from autotune.inputs.history.trainer import logged_figures, trainer_record, with_summary
from autotune.inputs.logs.log_file import COLOUR
from autotune.inputs.logs.output import ProcessOutput
from autotune.inputs.logs.steps import LoggedSteps, known_formats
from autotune.inputs.tables.run_row import RunRow
from autotune.schema.errors import BadInput
from autotune.schema.run import Run
from autotune.schema.units import MIB

# Of a long log, so much is read at the start and so much at the end.
HEAD_BYTES = 16 * MIB
TAIL_BYTES = MIB
MOST_LOGGED_STEPS = 200
RANK = re.compile(r"\[rank ?(\d+)\]", re.IGNORECASE)
NO_MEASUREMENT = (
    "No two of its lines give a step's time, in Megatron's, torchtitan's, DeepSpeed's or the "
    "Hugging Face Trainer's format, and none says that it ran out of memory."
)


def read_log_run(path: Path, reader: RecordReader) -> ReadRun:
    """Return the run in a log, with notes on what was assumed. Raise BadInput if it has none."""
    text = _last_attempt(_read_text(path))
    figures = logged_figures(text)
    if not (figures or _may_have_results(text)):
        raise BadInput(NO_MEASUREMENT)
    record = megatron_record(path, text) or torchtitan_record(text)
    if record is None:
        record = trainer_record(figures, reader.subject)
    if _prints_only_rank_0(text):
        record.columns["memory_rank"] = 0
    row = _measured(reader.row_of(record), text, record)
    if row.status == "ok":
        row = with_summary(row, figures, record)
    if not row.is_measured:
        raise BadInput(NO_MEASUREMENT)
    return row, record.notes


def _read_text(path: Path) -> str:
    try:
        text = read_log(path, HEAD_BYTES)
        unread_bytes = path.stat().st_size - HEAD_BYTES
        if unread_bytes > 0:
            with path.open("rb") as file:
                file.seek(-min(unread_bytes, TAIL_BYTES), os.SEEK_END)
                text += "\n" + file.read(TAIL_BYTES).decode(errors="replace")
    except OSError as error:
        raise BadInput(f"It cannot be read: {error.strerror}.") from error
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as in a log that is copied from a web page
    # A progress bar ends its lines with a carriage return.
    return COLOUR.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))


def _last_attempt(text: str) -> str:
    """Return the last start of Megatron that has a result. Earlier ones may have other settings."""
    attempts = START_LINE.split(text)[1:]
    return next(filter(_may_have_results, reversed(attempts)), text)


def _may_have_results(text: str) -> bool:
    """Return whether it is worth asking the user for the settings that the log lacks."""
    has_steps = any(log_format.may_match(text) for log_format in known_formats())
    return has_steps or TrainingBar(MOST_LOGGED_STEPS).may_match(text) or _ran_out(text) is not None


def _ran_out(text: str) -> Literal["device", "host"] | None:
    """Return whose memory this output says has run out, if any."""
    output = ProcessOutput()
    output.read(text)
    if output.device_oom:
        return "device"
    return "host" if output.host_oom else None


def _prints_only_rank_0(text: str) -> bool:
    return set(RANK.findall(text)) == {"0"}


def _measured(row: RunRow, text: str, record: RunRecord) -> RunRow:
    """Return the row with what the log's steps show."""
    problem = row.problem
    run = Run(problem=problem, recipe=row.recipe, steps=MOST_LOGGED_STEPS, warmup_steps=2, text="")
    logged = LoggedSteps(run, pattern=None)
    after_last_step = logged.read(text)
    if logged.global_batch not in (None, problem.job.global_batch):
        raise BadInput(
            f"Its steps have a global batch of {logged.global_batch}, and its settings one of "
            f"{problem.job.global_batch}. Set job.global_batch, or cut out the steps that ramp up."
        )

    ran_out = _ran_out(text if after_last_step is None else after_last_step)
    if ran_out == "device" or (ran_out and problem.cluster.platform == "cpu"):
        return replace(row, status="oom")

    if has_settled_peak(text):
        row = replace(
            row,
            reserved_bytes=logged.reserved_bytes or None,
            allocated_bytes=logged.allocated_bytes or None,
        )
    else:
        record.notes.append("Its peak is not used, since that is of the first step alone.")
    times_s = [step.time_s for step in logged.steps]
    if len(times_s) < 2:
        return row
    # Compiling and warming up take an unknown number of steps, so only the later half counts.
    step_time_s = statistics.median(times_s[len(times_s) // 2 :])
    return replace(row, tokens_per_s_per_device=problem.tokens_per_s_per_device(step_time_s))
