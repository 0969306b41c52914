"""Turn a run table's rows into what the search takes: a prior, and what each run showed."""

from collections.abc import Sequence

import numpy as np

from autotune.inputs.tables.run_row import RunRow
from autotune.planning.predict import by_problem, predict_as_read
from autotune.priors.columns import Recipes
from autotune.search.observations import Observation
from autotune.search.prior import Prior


def prior_of(rows: Sequence[RunRow], model_axes: Sequence[str] = ()) -> Prior:
    """Return the prior of these rows, in their order. It reads none of their outcomes."""
    parts = []
    order = []
    for problem, indices in by_problem(rows):
        recipes = Recipes.of([rows[index].recipe for index in indices])
        parts.append(Prior.of(problem, recipes, model_axes))
        order += indices
    return Prior.joined(parts).take(np.argsort(order))


def observations_of(rows: Sequence[RunRow], prior: Prior) -> list[Observation]:
    """Return what each row measured.

    A table may give another kind of peak than the prior does, such as the allocated bytes. So
    only the peak's ratio to the prediction of its own kind is used.
    """
    observations = []
    for index, predicted in enumerate(predict_as_read(rows)):
        row, ratio = predicted.row, predicted.memory_ratio
        observation = Observation(
            row=index,
            speed=row.tokens_per_s_per_device if row.finished else None,
            peak_bytes=float(prior.peak_bytes[index] / ratio) if ratio else None,
            fitted=row.fitted,
        )
        observations.append(observation)
    return observations
