"""A log or a tracker states only a part of a run. The command that is being run gives the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from autotune.inputs.config.presets import Presets
from autotune.inputs.tables.columns import CLUSTER_COLUMNS, JOB_COLUMNS, MODEL_COLUMNS, POOL_COLUMNS
from autotune.inputs.tables.problem_columns import problem_columns
from autotune.inputs.tables.row_reader import RowReader
from autotune.inputs.tables.run_row import RunRow
from autotune.inputs.tables.run_table import stated_cells
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

Columns = dict[str, Any]
"""Some of a run's values, by the names of a run table's columns."""
ReadRun = tuple[RunRow, list[str]]
"""A run, and the notes on what was assumed of it."""

IN_A_TABLE = "or write the run as a row of a run table"
SUGGESTIONS = {
    "recipe": "Give `plan` or `sweep` the command that ran after --, or name it with baseline=",
    "device": "Name it after the source, as in search.history=train.log@h100",
}


@dataclass(frozen=True)
class Subject:
    """The subject is what a history is to correct: a command's problems, or those of a table."""

    problems: Sequence[Problem] = ()
    like: Problem | None = None
    """A run that names this problem's device or framework gets its figures."""
    baseline: Recipe | None = None
    """The recipe that the user trains with today."""

    @classmethod
    def of(
        cls, problem: Problem, baseline: Recipe | None = None, others: Sequence[Problem] = ()
    ) -> "Subject":
        """Return the subject of a command, which may compare its problem with others."""
        return cls((problem, *others), problem, baseline)

    def common(self, names: Sequence[str]) -> Columns:
        """Return these columns' values if all the problems agree on them all, or else nothing."""
        choices = [{name: columns.get(name) for name in names} for columns in self._columns]
        return choices[0] if choices and all(other == choices[0] for other in choices) else {}

    @cached_property
    def _columns(self) -> list[Columns]:
        return [problem_columns(problem) for problem in self.problems]


@dataclass(kw_only=True)
class RunRecord:
    """A record is what one source says of one run."""

    columns: Columns = field(default_factory=dict)
    has_recipe: bool = False
    """Whether the columns hold the whole recipe, and not only a field or two."""
    notes: list[str] = field(default_factory=list)
    """What the user should know was assumed. Many runs may share a note."""


class RecordReader:
    """This turns records into rows, and takes what they do not state from the subject."""

    def __init__(self, subject: Subject, presets: Presets, device: str | None = None) -> None:
        """`device` is what the user says that the runs were on."""
        self.subject = subject
        self._device = device
        self._rows = RowReader(presets, subject.like)

    def row_of(self, record: RunRecord) -> RunRow:
        """Return the run, and note in the record what it took, or raise BadInput."""
        columns = {name: value for name, value in record.columns.items() if value is not None}
        if self._device:
            columns["device"] = self._device
        gaps = self._gaps(columns, record.has_recipe)
        missing = [name for name, values in gaps.items() if not values]
        if missing:
            raise _missing_error(missing)
        if gaps:
            record.notes.append(
                f"It does not state its {_listed(list(gaps))}. That is taken from this command."
            )
        for values in gaps.values():
            columns = values | columns
        return self._rows.read(stated_cells(map(_as_cell, columns.items())))

    def _gaps(self, columns: Mapping[str, Any], has_recipe: bool) -> dict[str, Columns]:
        """Return each part of a run that the columns lack, with the subject's values for it."""
        common = self.subject.common
        baseline = self.subject.baseline
        of_the_machine = [name for name in (*CLUSTER_COLUMNS, *POOL_COLUMNS) if name != "devices"]
        of_the_job = [name for name in JOB_COLUMNS if name != "global_batch"]
        parts = {
            "model": ("hidden" in columns, common(MODEL_COLUMNS)),
            "sequence length": ("seq_len" in columns, common(of_the_job)),
            "global batch": ("global_batch" in columns, common(["global_batch"])),
            "framework": ("framework" in columns, common(["framework"])),
            "device": ("device" in columns, common(of_the_machine) or common(["device"])),
            "number of devices": ("devices" in columns, common(["devices"])),
            "recipe": (has_recipe, dict(baseline.values) if baseline else {}),
        }
        return {name: values for name, (is_stated, values) in parts.items() if not is_stated}


def _missing_error(missing: Sequence[str]) -> BadInput:
    suggestions = [SUGGESTIONS[name] for name in missing if name in SUGGESTIONS]
    if not suggestions:
        suggestions.append("Ask about one problem that has the same")
    return BadInput(
        f"It does not state its {_listed(missing)}, and nothing else settles that. "
        f"{'. '.join(suggestions)}, {IN_A_TABLE}."
    )


def _listed(names: Sequence[str]) -> str:
    *first, last = names
    return f"{', '.join(first)} or {last}" if first else last


def _as_cell(column: tuple[str, Any]) -> tuple[str, str]:
    name, value = column
    if isinstance(value, list | tuple):
        return name, "+".join(map(str, value))
    return name, "" if value is None else str(value)
