"""The sweep's record: an Optuna study on SQLite, driven by ask and tell."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import optuna
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from pydantic import TypeAdapter, ValidationError
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from autotune.schema.errors import AutotuneError
from autotune.schema.gate import GateResult
from autotune.schema.outcome import Outcome, Trial, current_trials, latest_attempts
from autotune.schema.recipe import Choice
from autotune.schema.request import Request
from autotune.schema.result import Repeat, figures_of
from autotune.schema.run import Step
from autotune.schema.units import GIB
from autotune.search.candidates import Candidate
from autotune.search.prior import MODEL_PREFIX
from autotune.search.pruner import SlowTrialPruner
from autotune.search.sampler import BeliefSampler, Situation, report

STUDY_NAME = "sweep"
RECORD_KEY = "record"  # the user attribute that holds a finished trial, whole
REPEAT_KEY = "repeat {}"  # the study's, for each run of the finals
RECORD, REPEAT = TypeAdapter(Trial), TypeAdapter(Repeat)
PROJECTION_NOISE = 0.05  # what is wrong with one projection, beyond what is wrong with them all
DIRECTIONS = {
    "throughput": StudyDirection.MAXIMIZE,
    "memory": StudyDirection.MINIMIZE,
    "cost": StudyDirection.MINIMIZE,
}


class Study:
    def __init__(self, storage: RDBStorage, sampler: BeliefSampler, request: Request) -> None:
        self._request, self._sampler = request, sampler
        self._study = optuna.create_study(
            storage=storage,
            sampler=sampler,
            pruner=SlowTrialPruner(self._best_speed),
            study_name=STUDY_NAME,
            directions=[DIRECTIONS[objective] for objective in request.search.objective],
            load_if_exists=True,
        )
        self._running: dict[int, tuple[optuna.Trial, Candidate, float]] = {}
        self.attempts: list[Trial] = []  # every finished trial
        self.trials: list[Trial] = []  # without those that a retry has replaced
        for stored in self._study.get_trials(deepcopy=False):
            trial = _record_in(stored)
            sampler.recall(self._study, stored, None if trial is None else _values_of(trial))
            if trial is not None:
                self.attempts.append(trial)
            if (
                stored.state == TrialState.RUNNING
            ):  # its driver is gone, since we hold the folder's lock
                self._close(stored.number, trial)
        self._forget_superseded()
        self.repeats = _repeats_in(self._study)

    @property
    def trials_left(self) -> int:
        return max(
            0, self._request.search.trials - len(current_trials(self.trials)) - len(self._running)
        )

    def situation(self) -> Situation:
        return self._sampler.situation(self._study)

    def ask(self, candidate: Candidate) -> int:
        asked = self._sampler.ask(self._study, candidate.row)
        self._running[asked.number] = asked, candidate, time.time()
        return asked.number

    def should_prune(self, number: int, steps: Sequence[Step]) -> bool:
        asked, candidate, _ = self._running[number]
        for step in steps:
            if not step.warmup:
                asked.report(candidate.problem.tokens_per_s_per_device(step.time_s), step.number)
        return asked.should_prune()

    def tell(self, number: int, outcome: Outcome, gate: GateResult | None = None) -> None:
        asked, candidate, started_at_s = self._running.pop(number)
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
        if figures := outcome.figures:
            report(
                asked,
                speed=figures.tokens_per_s_per_device,
                noise=max(figures.noise, PROJECTION_NOISE * (figures.time_evidence == "projected")),
                timed=figures.time_evidence != "predicted",
                peak_bytes=figures.peak_bytes if figures.memory_evidence != "predicted" else None,
            )
            asked.set_constraint(
                "headroom_gib", (figures.peak_bytes - self._request.most_peak_bytes) / GIB
            )
        elif (
            outcome.status == "oom"
            and not outcome.of_host
            and outcome.needed_evidence != "predicted"
        ):
            report(asked, oom=True, peak_bytes=outcome.needed_bytes)
        # This one write is what makes the trial count. If the driver dies after it, the next one closes the trial.
        asked.set_user_attr(RECORD_KEY, RECORD.dump_python(trial, mode="json"))
        self.attempts.append(trial)
        self._close(number, trial)
        self._forget_superseded()

    def drop(self, number: int) -> None:
        """The trial does not count, and its recipe may be tried again."""
        del self._running[number]
        self._sampler.forget(self._study, number)
        self._close(number, None)

    def add_repeat(self, repeat: Repeat) -> None:
        self._study.set_user_attr(
            REPEAT_KEY.format(len(self.repeats)), REPEAT.dump_python(repeat, mode="json")
        )
        self.repeats.append(repeat)

    def _forget_superseded(self) -> None:
        """The belief has one observation of a candidate, and a retry's or a full trial's is the better."""
        self.trials = latest_attempts(self.attempts)
        for number in {trial.number for trial in self.attempts} - {
            trial.number for trial in current_trials(self.trials)
        }:
            self._sampler.forget(self._study, number)

    def _best_speed(self) -> float:
        in_full = (trial for trial in self.trials if trial.outcome.trainer == "full")
        finished = (figures_of(trial) for trial in in_full if trial.outcome.status == "ok")
        clear = (
            figures for figures in finished if figures.peak_bytes <= self._request.most_peak_bytes
        )
        return max((figures.tokens_per_s_per_device for figures in clear), default=0)

    def _close(self, number: int, trial: Trial | None) -> None:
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
            self._study.tell(
                number, [values[objective] for objective in self._request.search.objective]
            )


def _values_of(trial: Trial) -> dict[str, Choice]:
    return trial.recipe.values | {
        MODEL_PREFIX + name: value for name, value in vars(trial.model).items()
    }


def _record_in(stored: FrozenTrial) -> Trial | None:
    return (
        RECORD.validate_python(stored.user_attrs[RECORD_KEY])
        if RECORD_KEY in stored.user_attrs
        else None
    )


def _repeats_in(study: optuna.Study) -> list[Repeat]:
    attributes, repeats = study.user_attrs, list[Repeat]()
    while (key := REPEAT_KEY.format(len(repeats))) in attributes:
        repeats.append(REPEAT.validate_python(attributes[key]))
    return repeats


@contextmanager
def open_study(path: Path, sampler: BeliefSampler, request: Request) -> Iterator[Study]:
    if not path.exists():
        _create(path)
    with _storage(path) as storage:
        yield Study(storage, sampler, request)


def _create(path: Path) -> None:
    """Built aside and then renamed, since Optuna makes its tables one by one and may be killed between them."""
    draft = path.with_name(f".{path.name}.partial")
    for left_over in path.parent.glob(f"{draft.name}*"):
        left_over.unlink()
    with _storage(draft):
        pass
    draft.rename(path)


def read_study(path: Path) -> tuple[list[Trial], list[Repeat]]:
    """It changes nothing, so the sweep may still be running."""
    with _storage(path, skip_table_creation=True) as storage:
        try:
            study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
            return list(
                filter(None, map(_record_in, study.get_trials(deepcopy=False)))
            ), _repeats_in(study)
        except (KeyError, ValidationError) as error:
            raise AutotuneError(f"{path} is not a sweep's study.") from error


@contextmanager
def _storage(path: Path, *, skip_table_creation: bool = False) -> Iterator[RDBStorage]:
    url = URL.create("sqlite", database=str(path.absolute())).render_as_string()
    try:
        storage = RDBStorage(url, skip_table_creation=skip_table_creation)
        try:
            yield storage
        finally:
            storage.engine.dispose()
    except (SQLAlchemyError, StorageInternalError) as error:
        raise AutotuneError(
            f"{path} cannot be used: {str(error.__cause__ or error).splitlines()[0]}"
        ) from error
