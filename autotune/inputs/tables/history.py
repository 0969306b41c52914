"""Read the run tables that `search.history` names: files, sweeps' folders, or folders of either."""

from collections.abc import Callable, Sequence
from pathlib import Path

from autotune.inputs.config.presets import Presets, find_presets
from autotune.inputs.tables.run_row import RunRow
from autotune.inputs.tables.run_table import faults_of, read_run_table
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.units import counted

RUN_TABLE = "runs.csv"  # in a sweep's folder


def read_history(
    paths: Sequence[str],
    like: Problem | None = None,
    own: Path | None = None,
    note: Callable[[str], None] = lambda _: None,
    presets: Presets | None = None,
) -> list[RunRow]:
    """Return the runs in the tables. `note` is called with each note for the user.

    `like` is as in `read_run_table`. `own` is the table that is being written or replayed: it is
    skipped, since it is not its own history.
    """
    files = dict.fromkeys(file.resolve() for path in paths for file in _tables_in(Path(path)))
    if own is not None:
        files.pop(own.resolve(), None)
    runs: list[RunRow] = []
    faults: list[str] = []
    for file in files:
        table, rows = read_run_table(file, presets or find_presets(), like=like)
        for text in table.notes:
            note(f"{file}: {text}")
        runs += [row for row in rows if isinstance(row, RunRow)]
        faults += [f"{file}: {message}" for message in faults_of(table, rows)]
    if faults:
        count = counted(len(faults), "row")
        note(f"Left out of search.history, in whole or in part: {count}. {faults[0]}")
    return runs


def _tables_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / RUN_TABLE).exists():
        return [path / RUN_TABLE]
    tables = sorted([*path.glob("*.csv"), *path.glob(f"*/{RUN_TABLE}")])
    if not tables:
        raise BadInput(f"search.history={path} holds no run table and no sweep with a trial.")
    return tables
