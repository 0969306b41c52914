"""Turn MLflow's runs into the rows of a run table, whether a sweep or a Trainer wrote them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from autotune.inputs.history.records import ReadRun, RecordReader
from autotune.schema.errors import BadInput
from autotune.storage.history.mlflow_store import StoredRun
from autotune.storage.history.sweep_records import trial_record
from autotune.storage.history.trainer_records import TrainerRuns, is_trainer_run
from autotune.storage.mlflow.sweep_runs import SWEEP_TAG, TRIAL_TAG


def read_stored_runs(
    runs: Iterable[StoredRun], reader: RecordReader, own_sweep_id: str | None
) -> Iterator[ReadRun | BadInput]:
    """Yield each run, or why it cannot be used. A sweep is not its own history."""
    trainer_runs = TrainerRuns(reader)
    trials: list[StoredRun] = []
    parents_by_id: dict[str, StoredRun] = {}
    for run in runs:
        if SWEEP_TAG not in run.tags:
            yield _attempted(run, partial(_read_trainer_run, trainer_runs))
        elif TRIAL_TAG not in run.tags:
            parents_by_id[run.tags[SWEEP_TAG]] = run
        elif run.tags[SWEEP_TAG] != own_sweep_id and "status" in run.tags:
            trials.append(run)
    for trial in trials:
        parent = parents_by_id.get(trial.tags[SWEEP_TAG])
        yield _attempted(trial, partial(_read_trial, reader, parent))


def _read_trainer_run(trainer_runs: TrainerRuns, run: StoredRun) -> ReadRun:
    if not is_trainer_run(run):
        raise BadInput("Neither a sweep nor the Hugging Face Trainer wrote it.")
    return trainer_runs.read(run)


def _read_trial(reader: RecordReader, parent: StoredRun | None, trial: StoredRun) -> ReadRun:
    record = trial_record(trial, parent, reader.subject)
    return reader.row_of(record), record.notes


def _attempted(run: StoredRun, read: Callable[[StoredRun], ReadRun]) -> ReadRun | BadInput:
    try:
        return read(run)
    except BadInput as error:
        return BadInput(f"Run {run.tags.get('mlflow.runName', run.id)}: {error}")
