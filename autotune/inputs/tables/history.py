"""The run tables that `search.history` names: files, sweeps' folders, and folders of either."""

from collections.abc import Callable, Sequence
from pathlib import Path

from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.run_table import RunRow, faults_of, read_run_table
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem

RUN_TABLE = "runs.csv"  # in a sweep's folder


def read_history(
    paths: Sequence[str],
    like: Problem,
    own: Path | None,
    note: Callable[[str], None] = lambda _: None,
) -> tuple[list[RunRow], list[str]]:
    """The rows, and what cannot be read. `own` is the table being written or replayed: it is not its own history."""
    tables = dict.fromkeys(table.resolve() for path in paths for table in _tables_in(Path(path)))
    rows: list[RunRow] = []
    faults: list[str] = []
    for path in (table for table in tables if own is None or table != own.resolve()):
        table, its = read_run_table(path, find_presets(), like=like)
        for text in table.notes:
            note(f"{path}: {text}")
        rows += [row for row in its if isinstance(row, RunRow)]
        faults += [f"{path}: {fault}" for fault in faults_of(table, its)]
    return rows, faults


def _tables_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / RUN_TABLE).exists():
        return [path / RUN_TABLE]
    if tables := sorted([*path.glob("*.csv"), *path.glob(f"*/{RUN_TABLE}")]):
        return tables
    raise BadInput(f"search.history={path} holds no run table and no sweep with a trial.")
