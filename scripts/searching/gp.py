"""Optuna's GPSampler, kept to the candidates. It needs torch, so the product does not have it."""

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.priors.columns import Grid
from autotune.schema.recipe import in_order
from autotune.search.alternatives import TPE_STARTUP_TRIALS, RandomSampler
from autotune.search.regression import Array
from autotune.search.sampler import SearchState


class GpSampler(RandomSampler):
    """This sampler tries the candidate that is nearest to what Optuna's Gaussian process proposes.

    Like `tpe`, it starts with a few random trials, and an OOM has the speed 0.
    """

    def choose(self, situation: SearchState, rows: Array) -> int:
        """Return the row that is nearest to the proposal, which need not be a candidate."""
        generator = self._generator(situation)
        space, places = _encoded(self.belief.prior.grid)
        gp = optuna.samplers.GPSampler(
            n_startup_trials=TPE_STARTUP_TRIALS, seed=int(generator.integers(2**31))
        )
        study = optuna.create_study(sampler=gp, direction="maximize")
        for observation in situation.observations:
            params = {field: int(places[field][observation.row]) for field in space}
            value = observation.speed or 0
            study.add_trial(optuna.create_trial(params=params, distributions=space, value=value))

        distances = np.zeros(len(rows))
        for field, place in study.ask(space).params.items():
            steps = np.abs(places[field][rows] - place)
            distribution = space[field]
            is_ordered = isinstance(distribution, IntDistribution)
            distances += steps / distribution.high if is_ordered else steps > 0
        return int(generator.choice(rows[distances == distances.min()]))


def _encoded(grid: Grid) -> tuple[dict[str, BaseDistribution], dict[str, Array]]:
    """Return the space of the fields that vary, and each row's place among a field's values.

    Sizes keep their order, so that the process knows that 4 is nearer to 2 than to 16.
    """
    grid = grid.without_unused_values()
    space: dict[str, BaseDistribution] = {}
    places = {}
    for field in grid.fields:
        values = in_order(grid.values_of(field))
        if len(values) == 1:
            continue
        places[field] = grid.map(field, values.index)
        if all(type(value) is int for value in values):
            space[field] = IntDistribution(0, len(values) - 1)
        else:
            space[field] = CategoricalDistribution(range(len(values)))
    return space, places
