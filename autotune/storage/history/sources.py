"""Find what each entry of `search.history` stands for."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from autotune.inputs.files import exists
from autotune.inputs.history.trainer import RESULT_FILES
from autotune.schema.errors import BadInput
from autotune.schema.request import MLFLOW_PREFIX
from autotune.schema.sweep_files import RUN_TABLE

LOG_SUFFIXES = (".log", ".out", ".err")
SQLITE_HEADER = b"SQLite format 3\0"

Kind = Literal["table", "log", "result", "store", "experiment"]


@dataclass(frozen=True)
class Source:
    """A source is one file, one MLflow store or one MLflow experiment."""

    kind: Kind
    name: str
    device: str | None = None
    """The device that the user says its runs were on."""
    is_named: bool = True
    """The user named this very source, and not only its folder."""


def sources_of(entry: str) -> list[Source]:
    """Return the sources of one entry, which may end in @DEVICE."""
    name, sign, device = entry.rpartition("@")
    is_experiment = entry.startswith(MLFLOW_PREFIX)
    if sign and not exists(Path(entry)) and (is_experiment or exists(Path(name))):
        return [replace(source, device=device) for source in _sources_at(name)]
    return _sources_at(entry)


def _sources_at(name: str) -> list[Source]:
    if name.startswith(MLFLOW_PREFIX):
        return [Source("experiment", name)]
    path = Path(name)
    if not (exists(path) and path.is_dir()):
        return [_file_source(path)]
    if (path / RUN_TABLE).exists():
        return [_file_source(path / RUN_TABLE)]
    if tables := sorted([*path.glob("*.csv"), *path.glob(f"*/{RUN_TABLE}")]):
        return list(map(_file_source, tables))
    if any(path.glob("*/meta.yaml")):
        return [Source("store", str(path.resolve()))]
    for result in RESULT_FILES:
        if (path / result).exists():
            return [_file_source(path / result)]
    if logs := sorted(file for file in path.iterdir() if file.suffix in LOG_SUFFIXES):
        return [replace(_file_source(log), is_named=False) for log in logs]
    raise BadInput(
        f"search.history={path} holds no run table and no sweep with a trial, "
        "nor a log or MLflow's runs."
    )


def _file_source(path: Path) -> Source:
    kind: Kind = "table"
    if path.suffix.lower() in LOG_SUFFIXES:
        kind = "log"
    elif path.suffix.lower() == ".json":
        kind = "result"
    elif _is_sqlite(path):
        kind = "store"
    return Source(kind, str(path.resolve()))


def _is_sqlite(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():  # A pipe can be read only once.
            with path.open("rb") as file:
                return file.read(len(SQLITE_HEADER)) == SQLITE_HEADER
    return False
