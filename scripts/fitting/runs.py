"""A folder of run tables, read with the labels hidden."""

import csv
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.inputs.config.frameworks import build_framework
from autotune.inputs.config.presets import find_presets
from autotune.inputs.files import read_mapping
from autotune.inputs.tables.run_row import RunRow
from autotune.inputs.tables.run_table import read_run_table
from autotune.schema.framework import Framework

LABELS = ("source", "model", "notes", "group")


@dataclass(frozen=True)
class Run:
    table: str  # the file's name, for reports only
    group: str  # its tuning problem
    framework: str  # its profile, or its own name if it has none
    ok: bool
    row: RunRow | None  # None if it cannot be priced
    as_generic: RunRow | None  # the same, had its framework no profile

    @property
    def is_stated(self) -> bool:
        """A table that does not even say what was recomputed leaves too much open to fit to."""
        return self.ok and self.row is not None and "recompute" in self.row.stated


def profile(name: str) -> Framework:
    return build_framework(read_mapping(find_presets()["framework"][name].path))


def with_framework(row: RunRow, framework: Framework) -> RunRow:
    return replace(row, problem=replace(row.problem, framework=framework))


def read_runs(folder: Path) -> list[Run]:
    runs = []
    for path in sorted(folder.glob("*.csv")):
        with path.open(newline="", encoding="utf-8-sig") as file:
            records = list(csv.DictReader(file))
        rows, generic_rows = (
            _read_without(records, LABELS),
            _read_without(records, (*LABELS, "framework")),
        )
        for record, row, as_generic in zip(records, rows, generic_rows, strict=True):
            has_profile = row is not None and row.problem.framework.name != "generic"
            framework = (
                row.problem.framework.name if row and has_profile else record.get("framework", "")
            )
            ok = record.get("status", "ok") == "ok"
            runs.append(Run(path.stem, record.get("group", ""), framework, ok, row, as_generic))
    if not runs:
        raise SystemExit(f"{folder} has no run tables.")
    return runs


def _read_without(records: list[dict[str, str]], hidden: tuple[str, ...]) -> list[RunRow | None]:
    with tempfile.NamedTemporaryFile("w", newline="", suffix=".csv") as file:
        writer = csv.DictWriter(
            file, [name for name in records[0] if name not in hidden], extrasaction="ignore"
        )
        writer.writeheader()
        writer.writerows(records)
        file.flush()
        _, rows = read_run_table(Path(file.name), find_presets())
    return [row if isinstance(row, RunRow) else None for row in rows]
