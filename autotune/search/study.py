"""A sweep's record is an Optuna study on SQLite, driven by ask and tell."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import optuna
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from pydantic import ValidationError
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from autotune.schema.errors import AutotuneError
from autotune.schema.gate import GateResult
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Choice
from autotune.schema.request import Request
from autotune.schema.result import Repeat, figures_of
from autotune.schema.run import Step
from autotune.schema.trial import Trial, current_trials, latest_attempts
from autotune.schema.units import GIB
from autotune.search.candidates import Candidate
from autotune.search.prior import MODEL_PREFIX
from autotune.search.pruner import SlowTrialPruner
from autotune.search.sampler import BeliefSampler, SearchState, report
from autotune.storage.records.convert import dump_repeat, dump_trial, load_repeat, load_trial

STUDY_NAME = "sweep"
RECORD_KEY = "record"  # a trial's user attribute, which holds its record once it has finished
REPEAT_KEY = "repeat {}"  # the study's user attribute for each confirmation run
PROJECTION_NOISE = 0.05  # the error of one projection, beyond what all of them share
DIRECTIONS = {
    "throughput": StudyDirection.MAXIMIZE,
    "memory": StudyDirection.MINIMIZE,
    "cost": StudyDirection.MINIMIZE,
}


class _OpenTrial(NamedTuple):
    """An open trial has been asked for, and its outcome has not been told."""

    handle: optuna.Trial
    candidate: Candidate
    started_at_s: float


class Study:
    """A study holds a sweep's trials and repeats, and stores each as soon as it finishes.

    `attempts` holds every finished trial, and `trials` those that no retry has replaced.
    """

    def __init__(self, storage: RDBStorage, sampler: BeliefSampler, request: Request) -> None:
        self._request = request
        self._sampler = sampler
        self._study = optuna.create_study(
            storage=storage,
            sampler=sampler,
            pruner=SlowTrialPruner(self._best_speed),
            study_name=STUDY_NAME,
            directions=[DIRECTIONS[objective] for objective in request.search.objective],
            load_if_exists=True,
        )
        self._running: dict[int, _OpenTrial] = {}
        self.attempts: list[Trial] = []
        self.trials: list[Trial] = []
        for stored in self._study.get_trials(deepcopy=False):
            self._restore(stored)
        self._forget_superseded()
        self.repeats = _repeats_in(self._study)

    @property
    def trials_left(self) -> int:
        """How many more trials `search.trials` allows, beside the finished and running ones."""
        used = len(current_trials(self.trials)) + len(self._running)
        return max(0, self._request.search.trials - used)

    def search_state(self) -> SearchState:
        """Return what the trials have shown, and what is left to try."""
        return self._sampler.search_state(self._study)

    def ask(self, candidate: Candidate) -> int:
        """Start a trial of the candidate, and return its number."""
        handle = self._sampler.ask(self._study, candidate.row)
        self._running[handle.number] = _OpenTrial(handle, candidate, time.time())
        return handle.number

    def should_prune(self, number: int, steps: Sequence[Step]) -> bool:
        """Report a running trial's steps, and return whether to cut it short."""
        handle, candidate, _ = self._running[number]
        for step in steps:
            if not step.warmup:
                handle.report(candidate.problem.tokens_per_s_per_device(step.time_s), step.number)
        return handle.should_prune()

    def tell(self, number: int, outcome: Outcome, gate: GateResult | None = None) -> None:
        """Store a running trial's outcome, and let the sampler learn from it."""
        handle, candidate, started_at_s = self._running.pop(number)
        trial = Trial(
            number=number,
            model=candidate.problem.model,
            recipe=candidate.recipe,
            prediction=candidate.prediction,
            outcome=outcome,
            started_at_s=started_at_s,
            finished_at_s=time.time(),
            gate=gate,
            timeout_s=self._request.trainer.timeout_s,
        )
        self._report(handle, outcome)
        # This one write makes the trial count. If the driver dies after it, the next one closes it.
        handle.set_user_attr(RECORD_KEY, dump_trial(trial))
        self.attempts.append(trial)
        self._close(number, trial)
        self._forget_superseded()

    def drop(self, number: int) -> None:
        """End a running trial without counting it, so that its recipe may be tried again."""
        del self._running[number]
        self._sampler.forget(self._study, number)
        self._close(number, None)

    def add_repeat(self, repeat: Repeat) -> None:
        """Store a confirmation run."""
        self._study.set_user_attr(REPEAT_KEY.format(len(self.repeats)), dump_repeat(repeat))
        self.repeats.append(repeat)

    def _restore(self, stored: FrozenTrial) -> None:
        """Take over a trial from an earlier run of the sweep."""
        trial = _trial_in(stored)
        self._sampler.recall(self._study, stored, None if trial is None else _values_of(trial))
        if trial is not None:
            self.attempts.append(trial)
        # Its driver is gone, since this one holds the folder's lock.
        if stored.state == TrialState.RUNNING:
            self._close(stored.number, trial)

    def _report(self, handle: optuna.Trial, outcome: Outcome) -> None:
        """Tell the sampler whatever in the outcome is not merely predicted."""
        figures = outcome.figures
        if figures is None:
            device_overflowed = outcome.status == "oom" and not outcome.of_host
            if device_overflowed and outcome.needed_evidence != "predicted":
                report(handle, oom=True, peak_bytes=outcome.needed_bytes)
            return
        noise = figures.noise
        if figures.time_evidence == "projected":
            noise = max(noise, PROJECTION_NOISE)
        report(
            handle,
            speed=figures.tokens_per_s_per_device,
            noise=noise,
            timed=figures.time_evidence != "predicted",
            peak_bytes=figures.peak_bytes if figures.memory_evidence != "predicted" else None,
        )
        excess_bytes = figures.peak_bytes - self._request.most_peak_bytes
        handle.set_constraint("headroom_gib", excess_bytes / GIB)

    def _forget_superseded(self) -> None:
        """Leave the sampler one trial of each candidate: a retry or a full trial is the better."""
        self.trials = latest_attempts(self.attempts)
        current = {trial.number for trial in current_trials(self.trials)}
        for trial in self.attempts:
            if trial.number not in current:
                self._sampler.forget(self._study, trial.number)

    def _best_speed(self) -> float:
        """Return the best speed of a full trial that left its headroom, or 0 if there is none."""
        finished = [
            figures_of(trial)
            for trial in self.trials
            if trial.outcome.is_full and trial.outcome.status == "ok"
        ]
        speeds = [
            figures.tokens_per_s_per_device
            for figures in finished
            if figures.peak_bytes <= self._request.most_peak_bytes
        ]
        return max(speeds, default=0)

    def _close(self, number: int, trial: Trial | None) -> None:
        """Give Optuna's trial its final state and values."""
        if trial is None or trial.outcome.figures is None:
            self._study.tell(number, state=TrialState.FAIL)
        elif trial.outcome.status == "pruned":
            self._study.tell(number, state=TrialState.PRUNED)
        else:
            speed = trial.outcome.figures.tokens_per_s_per_device
            values = {
                "throughput": speed,
                "memory": trial.outcome.figures.peak_bytes / GIB,
                "cost": self._request.problem.cluster.cost_per_billion_tokens(speed) or 0,
            }
            self._study.tell(number, [values[name] for name in self._request.search.objective])


def _values_of(trial: Trial) -> dict[str, Choice]:
    """Return every setting of the trial that could be a parameter of the search."""
    model = trial.model
    shape = {MODEL_PREFIX + field.name: getattr(model, field.name) for field in fields(model)}
    return trial.recipe.values | shape


def _trial_in(stored: FrozenTrial) -> Trial | None:
    """Return the trial that Optuna's holds, or None if it never finished."""
    if RECORD_KEY not in stored.user_attrs:
        return None
    return load_trial(stored.user_attrs[RECORD_KEY])


def _repeats_in(study: optuna.Study) -> list[Repeat]:
    attributes = study.user_attrs
    repeats: list[Repeat] = []
    while (key := REPEAT_KEY.format(len(repeats))) in attributes:
        repeats.append(load_repeat(attributes[key]))
    return repeats


@contextmanager
def open_study(path: Path, sampler: BeliefSampler, request: Request) -> Iterator[Study]:
    """Open the study in this file, which is created if it is missing."""
    if not path.exists():
        _create(path)
    with _storage(path) as storage:
        yield Study(storage, sampler, request)


def _create(path: Path) -> None:
    """Build an empty database aside and then rename it.

    Optuna makes its tables one by one, and may be killed between them.
    """
    draft = path.with_name(f".{path.name}.partial")
    for left_over in path.parent.glob(f"{draft.name}*"):
        left_over.unlink()
    with _storage(draft):
        pass
    draft.rename(path)


def read_study(path: Path) -> tuple[list[Trial], list[Repeat]]:
    """Return the stored trials and repeats. It writes nothing, so the sweep may be running."""
    with _storage(path, skip_table_creation=True) as storage:
        try:
            study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
            trials = [_trial_in(stored) for stored in study.get_trials(deepcopy=False)]
            return [trial for trial in trials if trial is not None], _repeats_in(study)
        except (KeyError, ValidationError) as error:
            raise AutotuneError(f"{path} is not a sweep's study.") from error


@contextmanager
def _storage(path: Path, *, skip_table_creation: bool = False) -> Iterator[RDBStorage]:
    """Connect to a SQLite file, and turn its errors into AutotuneError."""
    url = URL.create("sqlite", database=str(path.absolute())).render_as_string()
    try:
        storage = RDBStorage(url, skip_table_creation=skip_table_creation)
        try:
            yield storage
        finally:
            storage.engine.dispose()
    except (SQLAlchemyError, StorageInternalError) as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise AutotuneError(f"{path} cannot be used: {reason}") from error
