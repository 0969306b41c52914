"""Record a trial that was handed out. `tell` does, and so does a sweep that finds its log."""

import time
from pathlib import Path

from autotune.frameworks.vocabulary import trial_in_words
from autotune.schema.errors import BadInput
from autotune.schema.trial import Trial
from autotune.search.candidates import Candidate
from autotune.tuning.handout.log import ToldLog, log_of
from autotune.tuning.handout.record import Handout, mark_told, read_handouts
from autotune.tuning.handout.runs import Elsewhere, read_run
from autotune.tuning.loop.record import record_trial
from autotune.tuning.loop.state import SweepState

WAITING_LOG = "told.txt"
"""A log waits under this name in its run's folder, if a sweep was running when it was told."""
NO_ROW = -1  # for a recipe that is no longer a candidate


def record_told(sweep: SweepState, folder: Path, handout: Handout, log: ToldLog) -> Trial:
    """Store, show and mirror a trial from its log, and return it."""
    study, number = sweep.study, handout.number
    if number not in study.handed_out:
        raise BadInput(f"Trial {number} of {sweep.folder} is not open, so nothing is recorded.")
    asked = study.handed_out[number]
    run = sweep.request.run(asked.recipe, asked.model)
    outcome = read_run(sweep, run, folder, handout, log)

    candidate = candidate_as_asked(sweep, asked)
    elapsed_s = (outcome.device_s or 0) / run.problem.cluster.devices
    started_at_s = log.started_at_s or time.time() - elapsed_s
    study.reopen(number, candidate, started_at_s)
    later = later_attempt(sweep, asked)
    if later and outcome.figures and not later.outcome.figures and candidate.row != NO_ROW:
        # A recipe's latest attempt is the one that counts, and that one gave no figures.
        study.drop(number)
        number = study.ask(candidate)
        sweep.observer.note(f"It takes the place of trial {later.number}, as trial {number}.")
    elif later:
        sweep.observer.note(
            f"Its recipe has since run as trial {later.number}, which is the one that counts. "
            "This run is kept as an earlier attempt."
        )
    if log.ended_at_s:
        # The marks have whole seconds.
        sweep.provenance.notice_rewrites(started_at_s, log.ended_at_s + 1)
    label = trial_in_words(sweep.request, asked.model, asked.recipe)
    sweep.observer.trial_started(number, label, run, asked.prediction)
    record_trial(sweep, Elsewhere(sweep.request), number, candidate, outcome)
    mark_told(folder, handout)
    return study.attempts[-1]


def record_waiting_logs(sweep: SweepState) -> None:
    """Record the trials that were told while a sweep held the folder."""
    if not sweep.study.handed_out:
        return
    for folder, handout in read_handouts(sweep.folder).items():
        path = folder / WAITING_LOG
        if handout.number not in sweep.study.handed_out or not path.is_file():
            continue
        try:
            log = log_of(handout, str(path), path.read_text(encoding="utf-8"))
            record_told(sweep, folder, handout, log)
        except BadInput as error:
            sweep.observer.note(str(error))
        path.unlink()


def candidate_as_asked(sweep: SweepState, asked: Trial) -> Candidate:
    """Return a handed-out trial's candidate, with what was predicted when it was asked for."""
    rows = sweep.candidates.rows_with(asked.model, asked.recipe.values)
    return Candidate(
        row=int(rows[0]) if len(rows) else NO_ROW,
        problem=sweep.request.problem_of(asked.model),
        recipe=asked.recipe,
        prediction=asked.prediction,
    )


def later_attempt(sweep: SweepState, asked: Trial) -> Trial | None:
    """Return the full trial that a sweep has given this one's recipe while it was out, if any."""
    for trial in sweep.study.trials:
        if trial.subject == asked.subject and trial.number > asked.number:
            return trial
    return None


def trials_out(sweep: SweepState) -> list[int]:
    """Return the numbers of the trials that are out, but not those that a sweep has run since."""
    handed_out = sweep.study.handed_out
    return [number for number, asked in handed_out.items() if not later_attempt(sweep, asked)]
