"""Read a folder of run tables, with the labels hidden from the prior."""

import csv
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.inputs.config.frameworks import named_framework
from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.run_row import RunRow
from autotune.inputs.tables.run_table import read_run_table
from autotune.schema.framework import Framework

LABELS = ("source", "model", "notes", "group")


@dataclass(frozen=True)
class PublishedRun:
    """One row of a run table."""

    table: str
    """The file's name, for reports only."""
    group: str
    """The tuning problem that it belongs to."""
    framework: str
    """The name of its profile, or its own name if it has none."""
    ok: bool
    row: RunRow | None
    """None if the prior cannot estimate it."""
    as_generic: RunRow | None
    """The same row, as it would be read if its framework had no profile."""

    @property
    def is_usable(self) -> bool:
        """Whether it can be fitted to. A row that does not say what was recomputed cannot."""
        return self.ok and self.row is not None and "recompute" in self.row.stated

    @property
    def has_memory(self) -> bool:
        """Whether it reports a peak."""
        return bool(self.row.reserved_bytes or self.row.allocated_bytes)


def profile(name: str) -> Framework:
    """Return the profile of this name."""
    return named_framework(name, find_presets())


def with_framework(row: RunRow, framework: Framework) -> RunRow:
    """Return the row with another profile."""
    return replace(row, problem=replace(row.problem, framework=framework))


def read_runs(folder: Path) -> list[PublishedRun]:
    """Return the rows of all the folder's tables."""
    runs = [run for path in sorted(folder.glob("*.csv")) for run in _read_table(path)]
    if not runs:
        raise SystemExit(f"{folder} has no run tables.")
    return runs


def _read_table(path: Path) -> list[PublishedRun]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        records = list(csv.DictReader(file))
    rows = _read_without(records, LABELS)
    generic_rows = _read_without(records, (*LABELS, "framework"))

    runs = []
    for record, row, as_generic in zip(records, rows, generic_rows, strict=True):
        framework = record.get("framework", "")
        if row is not None and row.problem.framework.name != "generic":
            framework = row.problem.framework.name
        ok = record.get("status", "ok") == "ok"
        runs.append(
            PublishedRun(path.stem, record.get("group", ""), framework, ok, row, as_generic)
        )
    return runs


def _read_without(records: list[dict[str, str]], hidden: tuple[str, ...]) -> list[RunRow | None]:
    columns = [name for name in records[0] if name not in hidden]
    with tempfile.NamedTemporaryFile("w", newline="", suffix=".csv") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(records)
        file.flush()
        _, rows = read_run_table(Path(file.name), find_presets())
    return [row if isinstance(row, RunRow) else None for row in rows]
