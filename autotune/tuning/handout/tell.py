"""`tell` records a trial from its log, whichever machine and folder it is typed in."""

from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from pathlib import Path

from autotune.inputs.commands.words import command_of
from autotune.inputs.config.request import load_request
from autotune.inputs.files import exists
from autotune.schema.errors import BadInput
from autotune.schema.handouts import Told
from autotune.schema.observer import Observer
from autotune.schema.request import Request
from autotune.schema.sweep_files import MANIFEST, RUN_TABLE
from autotune.schema.trial import Trial
from autotune.search.candidates import Candidate
from autotune.storage.files import write_text
from autotune.storage.folder import Folder, SweepIsRunning, in_turn, locked, open_folder
from autotune.storage.location import as_resumed
from autotune.storage.manifest import changed_files, read_manifest
from autotune.tuning.command_request import first_setup
from autotune.tuning.handout.choice import choose
from autotune.tuning.handout.first_run import finish_first_run, record_baseline
from autotune.tuning.handout.log import ToldLog, log_of, read_told_log
from autotune.tuning.handout.record import ASKED_FIRST_RUN, Handout, read_handouts
from autotune.tuning.handout.recording import (
    WAITING_LOG,
    record_told,
    record_waiting_logs,
    trials_out,
)
from autotune.tuning.loop.state import SweepState
from autotune.tuning.preflight import find_candidates
from autotune.tuning.sweep import ReportWriter, conclude, opened_state, save_result
from autotune.tuning.time_budget import TimeBudget


def tell(
    path: Path,
    number: int,
    source: str,
    observer: Observer,
    write_report: ReportWriter | None = None,
    *,
    has_ended: bool = False,
) -> Told:
    """Record a trial of the sweep in this folder. `source` is its log's path, or - for stdin."""
    _open_handout(path, number)  # A wrong number is refused before standard input is read.
    text = read_told_log(source, has_ended=has_ended)
    with in_turn(path), ExitStack() as stack:
        run_folder, handout = _open_handout(path, number)
        log = log_of(handout, source, text)
        # The sweep's paths are relative to where it was asked for, and so is its MLflow store.
        if Path(handout.working_folder).is_dir() and not Path().samefile(handout.working_folder):
            path, run_folder = path.absolute(), run_folder.absolute()
            stack.enter_context(chdir(handout.working_folder))
        if handout.first_run_of:
            return _tell_first_run(path, handout, log, observer, write_report)

        try:
            stack.enter_context(locked(path))
        except SweepIsRunning:
            write_text(run_folder / WAITING_LOG, text)
            observer.status(f"A sweep is running in {path}, and will record trial {number}.")
            return Told(out=path)
        # The folder is taken as it is. Whatever differs here must not make the sweep begin afresh.
        manifest = read_manifest(path, suggestion="Name the folder that `ask` gave.")
        if changes := changed_files(manifest):
            observer.note(f"Since the sweep began, {'; '.join(changes)}.")
        folder = Folder(path, manifest.id)
        with _opened(_stored_request(path), folder, observer) as sweep:
            (run_folder / WAITING_LOG).unlink(missing_ok=True)
            trial = record_told(sweep, run_folder, handout, log)
            record_waiting_logs(sweep)
            return _saved(sweep, folder, trial, write_report)


def _open_handout(path: Path, number: int) -> tuple[Path, Handout]:
    """Return the trial's folder and its record. Raise BadInput unless it waits to be told."""
    if not (exists(path / MANIFEST) or exists(path / ASKED_FIRST_RUN)):
        raise BadInput(f"{path} is not a sweep's folder. Name the one that `autotune ask` gave.")
    handouts = read_handouts(path)
    out = {handout.number: folder for folder, handout in handouts.items() if not handout.is_told}
    if number in out:
        return out[number], handouts[out[number]]
    still_out = f"These are out: {', '.join(map(str, sorted(out)))}." if out else "None is out."
    if any(handout.number == number for handout in handouts.values()):
        raise BadInput(f"Trial {number} has already been told, and stays as it is. {still_out}")
    raise BadInput(f"`autotune ask` has handed out no trial {number} of {path}. {still_out}")


def _stored_request(path: Path) -> Request:
    """Return the sweep's request from its saved config, in which nothing is left to detect."""
    request = as_resumed(load_request([str(path)], for_sweep=True))
    if not request.trainer.capabilities.edits_command:
        return request
    return replace(request, setup=first_setup(request, command_of(request.trainer), path))


@contextmanager
def _opened(request: Request, folder: Folder, observer: Observer) -> Iterator[SweepState]:
    candidates = find_candidates(request, Observer(), folder.path / RUN_TABLE)
    with opened_state(request, candidates, folder, observer, TimeBudget(request, None)) as sweep:
        yield sweep


def _tell_first_run(
    path: Path,
    handout: Handout,
    log: ToldLog,
    observer: Observer,
    write_report: ReportWriter | None,
) -> Told:
    request = finish_first_run(path, handout, log, observer)
    if request is None:
        return Told(out=path)
    for note in request.notes:
        observer.note(note)
    with open_folder(request) as folder, _opened(request, folder, observer) as sweep:
        return _saved(sweep, folder, record_baseline(sweep, handout), write_report)


def _saved(
    sweep: SweepState, folder: Folder, trial: Trial, write_report: ReportWriter | None
) -> Told:
    """Save the result so far, or the whole result if that trial has ended the search."""
    observer, sweep.observer = sweep.observer, Observer()  # The next `ask` gives these notes.
    choice = choose(sweep)
    sweep.observer = observer
    waiting = tuple(trials_out(sweep))
    if waiting or isinstance(choice, Candidate):
        save_result(sweep, folder, "interrupted")
        return Told(out=folder.path, trial=trial, waiting=waiting)
    return Told(out=folder.path, trial=trial, result=conclude(sweep, folder, choice, write_report))
