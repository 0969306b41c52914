"""The sweep's record: an Optuna study on SQLite, driven by ask and tell."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from optuna.trial import TrialState
from pydantic import TypeAdapter
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from autotune.schema.errors import AutotuneError
from autotune.schema.outcome import Outcome, Prediction, Trial
from autotune.schema.recipe import Recipe
from autotune.search.sampler import RECORD_KEY, PriorSampler

STUDY_NAME = "sweep"
RECORD = TypeAdapter(Trial)


class Study:
    def __init__(self, study: optuna.Study, sampler: PriorSampler, max_trials: int) -> None:
        self._study, self._sampler, self._max_trials = study, sampler, max_trials
        self._running: dict[int, tuple[optuna.Trial, float]] = {}
        self.trials: list[Trial] = []
        for stored in study.get_trials(deepcopy=False):
            trial = RECORD.validate_python(stored.user_attrs[RECORD_KEY]) if RECORD_KEY in stored.user_attrs else None
            if trial is not None:
                self.trials.append(trial)
            if stored.state == TrialState.RUNNING:  # its driver is gone, since we hold the folder's lock
                self._close(stored.number, trial)

    @property
    def trials_left(self) -> int:
        return max(0, self._max_trials - len(self.trials) - len(self._running))

    @property
    def wants_a_trial(self) -> bool:
        return self.trials_left > 0 and self._sampler.next_recipe(self._study) is not None

    def ask(self) -> tuple[int, Recipe]:
        asked = self._study.ask(self._sampler.distributions)
        self._running[asked.number] = asked, time.time()
        return asked.number, self._sampler.recipe_of(asked.params)

    def tell(self, number: int, prediction: Prediction, outcome: Outcome) -> Trial:
        asked, started_at_s = self._running.pop(number)
        trial = Trial(
            number=number,
            recipe=self._sampler.recipe_of(asked.params),
            prediction=prediction,
            outcome=outcome,
            started_at_s=started_at_s,
            finished_at_s=time.time(),
        )
        # This one write is what makes the trial count. If the driver dies after it, the next one closes the trial.
        asked.set_user_attr(RECORD_KEY, RECORD.dump_python(trial, mode="json"))
        self.trials.append(trial)
        self._close(number, trial)
        return trial

    def _close(self, number: int, trial: Trial | None) -> None:
        if trial is not None and trial.outcome.figures is not None:
            self._study.tell(number, trial.outcome.figures.tokens_per_s_per_device)
        else:
            self._study.tell(number, state=TrialState.FAIL)


@contextmanager
def open_study(path: Path, sampler: PriorSampler, max_trials: int) -> Iterator[Study]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        storage = RDBStorage(URL.create("sqlite", database=str(path.absolute())).render_as_string())
        try:
            study = optuna.create_study(
                storage=storage, sampler=sampler, study_name=STUDY_NAME, direction="maximize", load_if_exists=True
            )
            yield Study(study, sampler, max_trials)
        finally:
            storage.engine.dispose()
    except (SQLAlchemyError, StorageInternalError) as error:
        raise AutotuneError(f"{path} cannot be used: {str(error.__cause__ or error).splitlines()[0]}") from error
