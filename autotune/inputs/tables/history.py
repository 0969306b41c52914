"""Read the run tables that `search.history` names: files, sweeps' folders, or folders of either."""

from collections.abc import Callable, Sequence
from pathlib import Path

from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.run_row import RunRow
from autotune.inputs.tables.run_table import faults_of, read_run_table
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem

RUN_TABLE = "runs.csv"  # in a sweep's folder


def read_history(
    paths: Sequence[str],
    like: Problem,
    own: Path | None,
    note: Callable[[str], None] = lambda _: None,
) -> tuple[list[RunRow], list[str]]:
    """Return the runs in the tables, and a message for each row that cannot be read.

    `like` is as in `read_run_table`. `own` is the table that is being written or replayed: it is
    skipped, since it is not its own history. `note` is called with each note for the user.
    """
    files = dict.fromkeys(file.resolve() for path in paths for file in _tables_in(Path(path)))
    if own is not None:
        files.pop(own.resolve(), None)
    runs: list[RunRow] = []
    errors: list[str] = []
    for file in files:
        table, rows = read_run_table(file, find_presets(), like=like)
        for text in table.notes:
            note(f"{file}: {text}")
        runs += [row for row in rows if isinstance(row, RunRow)]
        errors += [f"{file}: {message}" for message in faults_of(table, rows)]
    return runs, errors


def _tables_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / RUN_TABLE).exists():
        return [path / RUN_TABLE]
    tables = sorted([*path.glob("*.csv"), *path.glob(f"*/{RUN_TABLE}")])
    if not tables:
        raise BadInput(f"search.history={path} holds no run table and no sweep with a trial.")
    return tables
