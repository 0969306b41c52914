"""Read a folder of run tables, with the labels hidden from the prior."""

import argparse
import csv
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.run_row import RunRow
from autotune.inputs.tables.run_table import read_run_table
from autotune.priors.columns import Column

LABELS = ("source", "model", "notes", "group")


@dataclass(frozen=True)
class PublishedRun:
    """One row of a run table."""

    table: str
    """The file's name. Its rows share a cluster and a release, so they are left out together."""
    group: str
    """The tuning problem that it belongs to."""
    framework: str
    """The framework as the table names it."""
    ok: bool
    row: RunRow | None
    """None if the prior cannot estimate it."""


def names_in(text: str) -> list[str]:
    """Return the names in an option's value, which has commas between them."""
    return text.split(",")


def add_table_arguments(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    """Add the folder of run tables, and the option that sets some of their rows aside."""
    parser.add_argument(
        "runs", type=Path, nargs="?" if optional else None, help="a folder of run tables"
    )
    parser.add_argument(
        "--aside",
        type=names_in,
        default=[],
        metavar="NAME,NAME",
        help="never fit to the rows of these frameworks, or else of the tables with these names",
    )


def split_aside(
    runs: Sequence[PublishedRun], names: Sequence[str]
) -> tuple[list[PublishedRun], list[PublishedRun]]:
    """Return the runs that may be fitted to, and those that the names set aside."""
    frameworks = {run.framework for run in runs}.intersection(names)
    tables = set(names) - frameworks
    if unknown := tables - {run.table for run in runs}:
        raise SystemExit(f"--aside {','.join(sorted(unknown))} names no framework and no table.")
    kept: list[PublishedRun] = []
    aside: list[PublishedRun] = []
    for run in runs:
        (aside if run.framework in frameworks or run.table in tables else kept).append(run)
    return kept, aside


def table_weights(tables: Sequence[str]) -> Column:
    """Return a weight for each row, given its table, such that every table's add up to 1."""
    sizes = Counter(tables)
    return np.array([1 / sizes[table] for table in tables])


def read_runs(folder: Path) -> list[PublishedRun]:
    """Return the rows of all the folder's tables."""
    runs = [run for path in sorted(folder.glob("*.csv")) for run in _read_table(path)]
    if not runs:
        raise SystemExit(f"{folder} has no run tables.")
    return runs


def _read_table(path: Path) -> list[PublishedRun]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        records = list(csv.DictReader(file))
    return [
        PublishedRun(
            table=path.stem,
            group=record.get("group", ""),
            framework=record.get("framework", ""),
            ok=record.get("status", "ok") == "ok",
            row=row,
        )
        for record, row in zip(records, _read_without_labels(records), strict=True)
    ]


def _read_without_labels(records: list[dict[str, str]]) -> list[RunRow | None]:
    columns = [name for name in records[0] if name not in LABELS]
    with tempfile.NamedTemporaryFile("w", newline="", suffix=".csv") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(records)
        file.flush()
        _, rows = read_run_table(Path(file.name), find_presets())
    return [row if isinstance(row, RunRow) else None for row in rows]
