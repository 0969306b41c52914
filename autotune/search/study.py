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

from autotune.schema.comparable import speed_groups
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
PROBE_KEY = "probe"  # holds the record instead, if that trial was a memory probe
HANDED_OUT_KEY = "handed out"  # holds a record with no real outcome, from `ask` until `tell`
REPEAT_KEY = "repeat {}"  # the study's user attribute for each confirmation run
STEPS_TO_FIT = 2  # The second step is the first to meet the optimizer's state.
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
    is_probe: bool


class Study:
    """A study holds a sweep's trials and repeats, and stores each as soon as it finishes.

    `attempts` holds every finished trial, and `trials` those that no retry has replaced. Memory
    `probes` have the same record and share the trials' numbers, but do not count as trials.

    `handed_out` has the trials that someone else is to run, by number. They stay open from one
    driver to the next, and count as running only once they are reopened.
    """

    def __init__(self, storage: RDBStorage, sampler: BeliefSampler, request: Request) -> None:
        self._request = request
        self._sampler = sampler
        self._storage = storage
        techniques = sampler.belief.prior.grid.values_of("technique")
        self._ranked_techniques, *_ = speed_groups(request.problem, techniques)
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
        self.probes: list[Trial] = []
        self.handed_out: dict[int, Trial] = {}
        for stored in self._study.get_trials(deepcopy=False):
            self._restore(stored)
        self._forget_superseded()
        self.repeats = _repeats_in(self._study)

    @property
    def trials_left(self) -> int:
        """How many more trials `search.trials` allows, beside the finished and running ones.

        A running probe keeps a trial free for its recipe.
        """
        used = len(current_trials(self.trials)) + len(self._running)
        return max(0, self._request.search.trials - used)

    @property
    def has_answer(self) -> bool:
        """Whether a full trial has run to its end, and left the headroom."""
        return self._best_speed() > 0

    def search_state(self) -> SearchState:
        """Return what the trials have shown, and what is left to try."""
        return self._sampler.search_state(self._study)

    def ask(self, candidate: Candidate, *, is_probe: bool = False) -> int:
        """Start a trial of the candidate, or a probe of its memory, and return its number."""
        handle = self._sampler.ask(self._study, candidate.row)
        self._running[handle.number] = _OpenTrial(handle, candidate, time.time(), is_probe)
        return handle.number

    def hand_out(self, number: int) -> None:
        """Keep a running trial open after this driver ends, so that a later one can be told it."""
        trial = self._record_of(number, Outcome(status="failed", message="It has not been told."))
        self._running[number].handle.set_user_attr(HANDED_OUT_KEY, dump_trial(trial))
        self.handed_out[number] = trial

    def reopen(self, number: int, candidate: Candidate, started_at_s: float) -> None:
        """Count a trial that was handed out as running, so that it can be told."""
        study_id = self._storage.get_study_id_from_name(STUDY_NAME)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        stored = self._storage.get_trial(trial_id)
        self._sampler.recall(self._study, stored, _values_of(self.handed_out[number]))
        handle = optuna.Trial(self._study, trial_id)
        self._running[number] = _OpenTrial(handle, candidate, started_at_s, is_probe=False)

    def is_probing(self, number: int) -> bool:
        """Return whether this is the number of a memory probe that is running."""
        return number in self._running and self._running[number].is_probe

    def should_prune(self, number: int, steps: Sequence[Step]) -> bool:
        """Report a running trial's steps, and return whether it is clearly slow."""
        handle, candidate, *_ = self._running[number]
        for step in steps:
            if not step.warmup:
                handle.report(candidate.problem.tokens_per_s_per_device(step.time_s), step.number)
        return candidate.recipe.technique in self._ranked_techniques and handle.should_prune()

    def tell(self, number: int, outcome: Outcome, gate: GateResult | None = None) -> None:
        """Store a running trial's outcome, and let the sampler learn from it."""
        trial = self._record_of(number, outcome, gate)
        handle, *_, is_probe = self._running.pop(number)
        self._report(handle, trial, is_probe=is_probe)
        # This one write makes the trial count. If the driver dies after it, the next one closes it.
        handle.set_user_attr(PROBE_KEY if is_probe else RECORD_KEY, dump_trial(trial))
        (self.probes if is_probe else self.attempts).append(trial)
        self._close(number, None if is_probe else trial)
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

    def _record_of(self, number: int, outcome: Outcome, gate: GateResult | None = None) -> Trial:
        _, candidate, started_at_s, _ = self._running[number]
        return Trial(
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

    def _restore(self, stored: FrozenTrial) -> None:
        """Take over a trial from an earlier run of the sweep."""
        trial, probe = _record_in(stored, RECORD_KEY), _record_in(stored, PROBE_KEY)
        record = trial or probe
        self._sampler.recall(self._study, stored, None if record is None else _values_of(record))
        if trial is not None:
            self.attempts.append(trial)
        if probe is not None:
            self.probes.append(probe)
        if stored.state != TrialState.RUNNING:
            return
        if record is None and (handed_out := _record_in(stored, HANDED_OUT_KEY)):
            self.handed_out[stored.number] = handed_out
        else:  # Its driver is gone, since this one holds the folder's lock.
            self._close(stored.number, trial)

    def _report(self, handle: optuna.Trial, trial: Trial, *, is_probe: bool) -> None:
        """Tell the sampler whatever is not merely predicted, but no speed that cannot win."""
        outcome, figures = trial.outcome, trial.outcome.figures
        if figures is None:
            if outcome.overflowed:
                report(handle, oom=True, peak_bytes=outcome.needed_bytes)
            elif _fitted_before_it_ended(outcome):
                report(handle, fitted=True)
            return
        noise = figures.noise
        if figures.time_evidence == "projected":
            noise = max(noise, PROJECTION_NOISE)
        report(
            handle,
            speed=figures.tokens_per_s_per_device,
            noise=noise,
            timed=figures.time_evidence != "predicted" and self._can_win(trial),
            peak_bytes=figures.peak_bytes if figures.memory_evidence != "predicted" else None,
            probe=is_probe,
        )
        excess_bytes = figures.peak_bytes - self._request.most_peak_bytes
        if self._request.leaves_headroom(outcome):
            excess_bytes = min(0, excess_bytes)
        handle.set_constraint("headroom_gib", excess_bytes / GIB)

    def _can_win(self, trial: Trial) -> bool:
        return trial.recipe.technique in self._ranked_techniques and not trial.is_rejected

    def _forget_superseded(self) -> None:
        """Leave the sampler one trial of each candidate: a retry or a full trial is the better."""
        self.trials = latest_attempts(self.attempts)
        current = {trial.number for trial in current_trials(self.trials)}
        for trial in self.attempts:
            if trial.number not in current:
                self._sampler.forget(self._study, trial.number)
        outcomes = {(trial.model, trial.recipe): trial.outcome for trial in self.trials}
        for probe in self.probes:
            in_full = outcomes.get((probe.model, probe.recipe))
            if not probe.outcome.settles_memory or (in_full and in_full.settles_memory):
                self._sampler.forget(self._study, probe.number)

    def _best_speed(self) -> float:
        """Return the best speed of a full trial that left its headroom, or 0 if there is none."""
        finished = [
            trial for trial in self.trials if trial.outcome.is_full and trial.outcome.status == "ok"
        ]
        speeds = [
            figures_of(trial).tokens_per_s_per_device
            for trial in finished
            if self._request.leaves_headroom(trial.outcome) and self._can_win(trial)
        ]
        return max(speeds, default=0)

    def _close(self, number: int, trial: Trial | None) -> None:
        """Give Optuna's trial its final state and values."""
        self.handed_out.pop(number, None)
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


def _fitted_before_it_ended(outcome: Outcome) -> bool:
    """Return whether a run with no figures still shows that its recipe fits.

    A crash does not, since a lack of memory can be behind any error.
    """
    return outcome.status in ("timeout", "rejected") and len(outcome.steps) >= STEPS_TO_FIT


def _values_of(trial: Trial) -> dict[str, Choice]:
    """Return every setting of the trial that could be a parameter of the search."""
    model = trial.model
    shape = {MODEL_PREFIX + field.name: getattr(model, field.name) for field in fields(model)}
    return trial.recipe.values | shape


def _record_in(stored: FrozenTrial, key: str) -> Trial | None:
    """Return the trial or the probe that Optuna's trial holds under this key, if it has one."""
    return load_trial(stored.user_attrs[key]) if key in stored.user_attrs else None


def _records_in(study: optuna.Study, key: str) -> list[Trial]:
    records = [_record_in(stored, key) for stored in study.get_trials(deepcopy=False)]
    return [record for record in records if record is not None]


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
    with _stored_study(path) as study:
        return _records_in(study, RECORD_KEY), _repeats_in(study)


def read_probes(path: Path) -> list[Trial]:
    """Return the stored memory probes. It writes nothing, so the sweep may be running."""
    with _stored_study(path) as study:
        return _records_in(study, PROBE_KEY)


@contextmanager
def _stored_study(path: Path) -> Iterator[optuna.Study]:
    with _storage(path, skip_table_creation=True) as storage:
        try:
            yield optuna.load_study(study_name=STUDY_NAME, storage=storage)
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
