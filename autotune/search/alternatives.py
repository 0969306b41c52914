"""These are the samplers that `search.sampler` names.

Like the default one, tpe, random and grid try only candidates that may fit, and none twice.
"""

import numpy as np
import optuna
from optuna.study import StudyDirection

from autotune.priors.columns import Grid
from autotune.schema.request import SearchSettings
from autotune.search.acquisition import Aim
from autotune.search.observations import Observation
from autotune.search.regression import Array
from autotune.search.sampler import BeliefSampler, SearchState, distributions_of
from autotune.search.surrogate import Surrogate

# Optuna's default of 10 would be random search for the whole of a short sweep.
TPE_STARTUP_TRIALS = 4


class GridSampler(BeliefSampler):
    """This sampler tries the candidates in their listed order."""

    def choose(self, situation: SearchState, rows: Array) -> int:
        """Return the first of the rows."""
        return int(rows[0])


class RandomSampler(BeliefSampler):
    """This sampler tries the candidates in a random order."""

    seed = 0

    def choose(self, situation: SearchState, rows: Array) -> int:
        """Return one of the rows at random."""
        return int(self._generator(situation).choice(rows))

    def _generator(self, state: SearchState) -> np.random.Generator:
        """Return a generator for this point of the study, so that a resume draws the same."""
        return np.random.default_rng([self.seed, len(state.untried)])


class TpeSampler(RandomSampler):
    """This sampler is Optuna's tree-structured Parzen estimator, kept to the candidates."""

    def choose(self, situation: SearchState, rows: Array) -> int:
        """Return the row that is nearest to TPE's proposal.

        TPE proposes each parameter by itself, so the proposal need not be a candidate.
        """
        generator = self._generator(situation)
        proposal = self._propose(situation.observations, seed=int(generator.integers(2**31)))
        candidates = self.belief.prior.grid.take(rows)
        agreement = np.zeros(len(rows))
        for field, value in proposal.params.items():
            agreement += candidates.have(field, value)
        return int(generator.choice(rows[agreement == agreement.max()]))

    def _propose(self, observations: list[Observation], seed: int) -> optuna.Trial:
        """Return TPE's next trial in a scratch study that holds the observations."""
        grid = self.belief.prior.grid
        space = distributions_of(grid)
        directions = []
        if self.aim.speed:
            directions.append(StudyDirection.MAXIMIZE)
        if self.aim.memory:
            directions.append(StudyDirection.MINIMIZE)
        tpe = optuna.samplers.TPESampler(n_startup_trials=TPE_STARTUP_TRIALS, seed=seed)
        study = optuna.create_study(sampler=tpe, directions=directions)
        for observation in observations:
            trial = optuna.trial.create_trial(
                params=grid.row(observation.row, list(space)),
                distributions=space,
                values=self._objective_values(observation),
            )
            study.add_trial(trial)
        return study.ask(space)

    def _objective_values(self, observation: Observation) -> list[float]:
        """Return a value for each objective. One that was not observed is the worst possible."""
        values = []
        if self.aim.speed:
            values.append(observation.speed or 0)
        if self.aim.memory:
            values.append(observation.peak_bytes or np.inf)
        return values


SAMPLERS = {
    "belief": BeliefSampler,
    "tpe": TpeSampler,
    "random": RandomSampler,
    "grid": GridSampler,
}


def build_sampler(
    surrogate: Surrogate, settings: SearchSettings, params: Grid | None = None
) -> BeliefSampler:
    """Return the sampler that the settings ask for. `params` are as in `BeliefSampler`."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    min_fit_probability = settings.min_fit_probability
    if min_fit_probability is None:
        # A sweep that serves as a test skips nothing.
        min_fit_probability = 0.0 if settings.must_pass else Aim.min_fit_probability
    aim = Aim(
        speed=settings.seeks_speed,
        memory=settings.seeks_memory,
        tolerance=settings.tolerance,
        headroom=settings.headroom,
        min_fit_probability=min_fit_probability,
    )
    sampler = SAMPLERS[settings.sampler](surrogate, aim, params=params)
    if isinstance(sampler, RandomSampler):
        sampler.seed = settings.seed
    return sampler
