"""A job's record is written before it is submitted, so that a later driver can find the job."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from autotune.inputs.files import exists
from autotune.schema.errors import AutotuneError
from autotune.schema.recipe import Choice
from autotune.schema.sweep_files import TRIALS, UNFINISHED_FIRST_RUN
from autotune.storage.files import write_text
from autotune.storage.folder import EARLIER

RECORD = "job.json"


@dataclass(frozen=True, kw_only=True)
class Subject:
    """This says what a job runs. A job is taken over for a run with an equal subject."""

    model: str = ""
    """The label that tells its model from the sweep's others."""
    recipe: dict[str, Choice] | None = None
    """The values of a trial's recipe, or None if the job is not a trial or a repeat of one."""
    detail: str = ""
    """Whatever else decides the run."""


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """This is what is kept of a job, in its run's folder."""

    name: str
    """Its name in Slurm, which no other job has."""
    id: str | None = None
    """Its id, once sbatch or squeue has told it."""
    sweep: str
    """The absolute path of the sweep's folder, to which the job writes."""
    subject: Subject
    command: str
    sbatch_options: tuple[str, ...]
    devices: int
    timeout_s: float
    is_given_up: bool = False
    """Whether it has no result that a later driver could use."""


_ADAPTER = TypeAdapter(JobRecord)


def write_record(folder: Path, record: JobRecord) -> None:
    """Store the record in its run's folder."""
    write_text(folder / RECORD, _ADAPTER.dump_json(record, indent=2).decode() + "\n")


def records_in(sweep: Path) -> Iterator[tuple[Path, JobRecord]]:
    """Yield each job's folder and record, also of the trials that have been set aside.

    In a copy of a sweep's folder, the jobs of the original are left out.
    """
    for folders in (UNFINISHED_FIRST_RUN, f"{TRIALS}/*", f"{EARLIER}/*/{TRIALS}/*"):
        for path in sorted(sweep.glob(f"{folders}/{RECORD}")):
            try:
                record = _ADAPTER.validate_json(path.read_bytes())
            except (OSError, ValidationError) as error:
                raise AutotuneError(
                    f"{path} is damaged, so its job cannot be followed. "
                    "Cancel that job if squeue shows it, and delete the file."
                ) from error
            original = Path(record.sweep)
            if not exists(original) or original.samefile(sweep):
                yield path.parent, record


def subjects_left_behind(sweep: Path, stored_logs: Collection[str]) -> list[Subject]:
    """Return what the jobs run whose outcomes the sweep has yet to store."""
    return [
        record.subject
        for folder, record in records_in(sweep)
        if awaits_collection(sweep, folder, record, stored_logs)
    ]


def awaits_collection(
    sweep: Path, folder: Path, record: JobRecord, stored_logs: Collection[str]
) -> bool:
    """Return whether the sweep has yet to store the job's outcome.

    That follows from the logs of the stored outcomes, so no kill can lose one or count it twice.
    """
    place = folder.relative_to(sweep)
    is_stored = any(Path(log).is_relative_to(place) for log in stored_logs)
    return not (record.is_given_up or is_stored or place.parts[0] == EARLIER)
