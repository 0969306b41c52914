"""A run table's rows as the search takes them: a prior, and what each run showed."""

from collections.abc import Sequence

import numpy as np

from autotune.inputs.tables.run_table import RunRow
from autotune.planning.predict import by_problem, predict_rows
from autotune.priors.columns import Recipes
from autotune.search.prior import Prior
from autotune.search.residuals import Observation


def prior_of(rows: Sequence[RunRow], model_axes: Sequence[str] = ()) -> Prior:
    """It reads no outcome."""
    places = by_problem(rows)
    parts = [
        Prior.of(problem, Recipes.of([rows[i].recipe for i in its]), model_axes)
        for problem, its in places.items()
    ]
    return Prior.joined(parts).take(np.argsort(np.concatenate(list(places.values()))))


def observations_of(rows: Sequence[RunRow], prior: Prior) -> list[Observation]:
    """A table may give another kind of peak than the prior's, so only its ratio to that kind's prediction is used."""
    return [
        Observation(
            row=place,
            speed=each.row.tokens_per_s_per_device if each.row.finished else None,
            peak_bytes=float(prior.peak_bytes[place] / each.memory_ratio)
            if each.memory_ratio
            else None,
            fitted=each.row.fitted,
        )
        for place, each in enumerate(predict_rows(rows))
    ]
