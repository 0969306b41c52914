"""`search.sampler=tpe|random|grid`. They too try only candidates that may fit, and none twice."""

import numpy as np
import optuna
from optuna.study import StudyDirection

from autotune.priors.columns import Grid
from autotune.schema.request import SearchSettings
from autotune.search.choice import Aim
from autotune.search.regression import Array
from autotune.search.sampler import BeliefSampler, Situation, distributions_of
from autotune.search.surrogate import Surrogate

TPE_STARTUP_TRIALS = 4  # its own 10 would be random search for all of a short sweep
CAUTION_WITH_TRACES = 0.2  # they are there to settle what is in doubt, and an OOM costs no device


class GridSampler(BeliefSampler):
    def choose(self, situation: Situation, rows: Array) -> int:
        return int(rows[0])


class RandomSampler(BeliefSampler):
    seed = 0

    def choose(self, situation: Situation, rows: Array) -> int:
        return int(self._generator(situation).choice(rows))

    def _generator(self, situation: Situation) -> np.random.Generator:
        """One for each point in a study, so that a resumed sweep goes on as it would have."""
        return np.random.default_rng([self.seed, len(situation.untried)])


class TpeSampler(RandomSampler):
    """TPE proposes each parameter by itself, so its proposal moves to the nearest of the rows."""

    def choose(self, situation: Situation, rows: Array) -> int:
        grid, generator = self.belief.prior.grid, self._generator(situation)
        space = distributions_of(grid)
        tpe = optuna.samplers.TPESampler(
            n_startup_trials=TPE_STARTUP_TRIALS, seed=int(generator.integers(2**31))
        )
        directions = [StudyDirection.MAXIMIZE] * self.aim.speed + [
            StudyDirection.MINIMIZE
        ] * self.aim.memory
        study = optuna.create_study(sampler=tpe, directions=directions)
        for each in situation.observations:
            values = [each.speed or 0] * self.aim.speed + [
                each.peak_bytes or np.inf
            ] * self.aim.memory
            params = grid.row(each.row, list(space))
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=space, values=values)
            )
        candidates = grid.take(rows)
        agreement = np.zeros(len(rows))
        for field, value in study.ask(space).params.items():
            agreement += candidates.have(field, value)
        return int(generator.choice(rows[agreement == agreement.max()]))


SAMPLERS = {
    "belief": BeliefSampler,
    "tpe": TpeSampler,
    "random": RandomSampler,
    "grid": GridSampler,
}


def build_sampler(
    belief: Surrogate,
    settings: SearchSettings,
    params: Grid | None = None,
    *,
    only_traces: bool = False,
) -> BeliefSampler:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    usual_chance = 0.0 if settings.must_pass else Aim.min_fit_probability  # a test skips nothing
    aim = Aim(
        speed=settings.seeks_speed,
        memory=settings.seeks_memory,
        tolerance=settings.tolerance,
        headroom=settings.headroom,
        min_fit_probability=usual_chance
        if settings.min_fit_probability is None
        else settings.min_fit_probability,
        caution=CAUTION_WITH_TRACES if only_traces else Aim.caution,
    )
    sampler = SAMPLERS[settings.sampler](belief, aim, params=params)
    if isinstance(sampler, RandomSampler):
        sampler.seed = settings.seed
    return sampler
