"""A command that only a run can explain is trial 0 as it is. Telling that begins its sweep."""

from pathlib import Path

from autotune.frameworks.vocabulary import trial_in_words
from autotune.schema.errors import AutotuneError
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome
from autotune.schema.request import Request
from autotune.schema.run import Failure
from autotune.schema.sweep_files import FIRST_RUN
from autotune.schema.trial import Trial
from autotune.storage.files import write_text
from autotune.storage.folder import locked
from autotune.tuning.command_request import CommandSweep
from autotune.tuning.handout.log import ToldLog
from autotune.tuning.handout.record import ASKED_FIRST_RUN, RECORD, Handout, mark_told
from autotune.tuning.handout.runs import Elsewhere, EndedProcess, elapsed_in, settled
from autotune.tuning.loop.record import record_trial
from autotune.tuning.loop.state import SweepState
from autotune.tuning.runners.attached.first_run import (
    first_outcome,
    follow_first_run,
    read_first_run,
    save_first_run,
)
from autotune.tuning.runners.command.pool import LOG


def finish_first_run(
    path: Path, handout: Handout, log: ToldLog, observer: Observer
) -> Request | None:
    """Make the told run the sweep's first, and return the request that follows from it.

    Return None if a sweep has meanwhile made a first run of its own.
    """
    typed, folder = handout.first_run_of, path / ASKED_FIRST_RUN
    assert typed is not None, "the handout is a first run"
    config_dir = Path(typed.config_dir) if typed.config_dir else None
    sweep = CommandSweep([*typed.settings, f"out={path}"], typed.words, config_dir)
    write_text(folder / LOG, log.output)
    if _has_begun_since(path, folder):
        mark_told(folder, handout)
        observer.status(
            f"A sweep has since run your command itself, as trial 0. This run is kept in {folder}."
        )
        return None

    failure = _failure_of(sweep.how_to_run, folder, log)
    with locked(path):
        try:
            save_first_run(folder, sweep.command, elapsed_in(log), failure, given_gpus=())
        except AutotuneError as error:
            (folder / RECORD).unlink()
            raise AutotuneError(f"{error}\nThe next `ask` hands it out again.") from error
        mark_told(folder, handout)
        sweep.begin(folder, ["your command or its files have changed"], observer)
    return sweep.remembered_request()


def record_baseline(sweep: SweepState, handout: Handout) -> Trial:
    """Store the first run as the trial of the user's own recipe, and return it."""
    request, row = sweep.request, sweep.candidates.users_row
    first_run = read_first_run(sweep.folder)
    assert handout.first_run_of and first_run and row is not None, "it has just been told"
    sweep.provenance.take_conditions(handout.first_run_of.conditions)
    candidate = sweep.candidates.at(row, sweep.search_state().forecast)
    number, run = sweep.study.ask(candidate), request.run(candidate.recipe)
    label = trial_in_words(request, candidate.problem.model, candidate.recipe)
    sweep.observer.trial_started(number, label, run, candidate.prediction)
    outcome = first_outcome(request, run, *first_run)
    record_trial(sweep, Elsewhere(request), number, candidate, outcome)
    return sweep.study.attempts[-1]


def _has_begun_since(path: Path, folder: Path) -> bool:
    """Return whether the sweep has a first run that is newer than the one in this folder."""
    own = path / FIRST_RUN / LOG
    return own.exists() and own.stat().st_mtime > (folder / RECORD).stat().st_mtime


def _failure_of(request: Request, folder: Path, log: ToldLog) -> Failure | None:
    """Return why the run did not reach its end, if it did not."""

    def outcome_at(exit_status: int) -> Outcome:
        running = follow_first_run(EndedProcess(exit_status), request, folder)
        steps = tuple(running.receive())
        failure = running.end()
        if failure is None:
            return Outcome(status="ok", steps=steps)
        return Outcome(**vars(failure), steps=steps)

    outcome = settled(outcome_at, log, request.trainer.steps)
    if outcome.status == "ok":
        return None
    return Failure(
        status="oom" if outcome.status == "oom" else "failed",
        message=outcome.message,
        traceback=outcome.traceback,
        of_host=outcome.of_host,
    )
