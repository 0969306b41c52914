"""Read all the runs that `search.history` names, as the rows of a run table."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune.inputs.config.presets import Presets, find_presets
from autotune.inputs.files import read_mapping
from autotune.inputs.history.logs import read_log_run
from autotune.inputs.history.records import ReadRun, RecordReader, Subject
from autotune.inputs.history.trainer import read_result_run
from autotune.inputs.tables.csv_file import NoHeader
from autotune.inputs.tables.run_row import RunRow
from autotune.inputs.tables.run_table import faults_of, read_run_table
from autotune.schema.errors import BadInput
from autotune.schema.request import MLFLOW_PREFIX
from autotune.schema.sweep_files import MANIFEST
from autotune.schema.units import counted
from autotune.storage.history.sources import Source, sources_of

TABLE_SUFFIXES = (".csv", ".tsv")


def read_history(
    entries: Sequence[str],
    subject: Subject,
    own: Path | None = None,
    note: Callable[[str], None] = lambda _: None,
    presets: Presets | None = None,
) -> list[RunRow]:
    """Return the runs in the entries. `note` is called with each note for the user.

    `own` is the table that is being written or replayed. It is skipped, and so are its sweep's runs
    in MLflow, since it is not its own history.
    """
    reader = _SourceReader(subject, presets or find_presets(), own, note)
    sources = dict.fromkeys(source for entry in entries for source in sources_of(entry))
    own_name = str(own.resolve()) if own else None
    rows = [row for source in sources if source.name != own_name for row in reader.read(source)]
    if reader.faults:
        count = counted(len(reader.faults), "row")
        note(f"Left out of search.history, in whole or in part: {count}. {reader.faults[0]}")
    return rows


class _SourceReader:
    """This reads sources of any kind, and collects the faults of the runs that it leaves out."""

    def __init__(
        self, subject: Subject, presets: Presets, own: Path | None, note: Callable[[str], None]
    ) -> None:
        self._subject, self._presets, self._own, self._note = subject, presets, own, note
        self.faults: list[str] = []

    def read(self, source: Source) -> list[RunRow]:
        """Return the source's runs. Raise BadInput if the user named it, and it cannot be read."""
        if source.kind == "table":
            return self._read_table(source)
        try:
            return self._kept(source, self._runs_of(source))
        except BadInput as error:
            if source.is_named:
                raise BadInput(f"search.history={source.name}: {error}") from error
            return self._kept(source, [error])

    def _read_table(self, source: Source) -> list[RunRow]:
        path = Path(source.name)
        try:
            table, rows = read_run_table(path, self._presets, like=self._subject.like)
        except NoHeader as error:
            if path.suffix.lower() in TABLE_SUFFIXES or not path.is_file():
                raise
            try:  # A log may have any name.
                return self._kept(source, self._runs_of(replace(source, kind="log")))
            except BadInput as log_error:
                raise BadInput(f"{error} Nor can it be used as a log. {log_error}") from error
        if source.device:
            raise BadInput(f"{path} states each run's device. Leave out @{source.device}.")
        for text in table.notes:
            self._note(f"{path}: {text}")
        self.faults += [f"{path}: {message}" for message in faults_of(table, rows)]
        return [row for row in rows if isinstance(row, RunRow)]

    def _runs_of(self, source: Source) -> Iterable[ReadRun | BadInput]:
        reader = RecordReader(self._subject, self._presets, source.device)
        if source.kind == "log":
            return [read_log_run(Path(source.name), reader)]
        if source.kind == "result":
            return [read_result_run(Path(source.name), reader)]
        # These imports wait until here, so that no other plan waits for SQLAlchemy's.
        from autotune.storage.history.mlflow_runs import read_stored_runs
        from autotune.storage.history.mlflow_store import runs_in, runs_of_experiment

        if source.kind == "store":
            stored = runs_in(Path(source.name))
        else:
            stored = runs_of_experiment(source.name.removeprefix(MLFLOW_PREFIX))
        return read_stored_runs(stored, reader, self._own_sweep_id())

    def _kept(self, source: Source, runs: Iterable[ReadRun | BadInput]) -> list[RunRow]:
        """Return the runs that could be read, and give each of their notes once."""
        rows = []
        runs_by_note: Counter[str] = Counter()
        for run in runs:
            if isinstance(run, BadInput):
                self.faults.append(f"{source.name}: {run}")
            else:
                rows.append(run[0])
                runs_by_note[" ".join(run[1])] += 1
        for text, count in runs_by_note.items():
            which = f", each of {counted(count, 'run')}" if count > 1 else ""
            if text:
                self._note(f"{source.name}{which}: {text}")
        return rows

    def _own_sweep_id(self) -> str | None:
        if self._own:
            with suppress(BadInput):
                return read_mapping(self._own.with_name(MANIFEST)).get("id")
        return None
