"""The work of many unlike runs as one `StepWork`, so that one call times them all."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from autotune.inputs.tables.run_row import RunRow
from autotune.planning.predict import by_problem
from autotune.priors.columns import Recipes, Tally
from autotune.priors.layouts import Layouts
from autotune.priors.pipeline import slowest_candidates
from autotune.priors.predict import batches
from autotune.priors.time.work import StepWork, step_work

BY_UNIT = ("unit_costs", "stage_counts", "model_counts")


def stacked_work(rows: Sequence[RunRow]) -> StepWork:
    """Return the work of each row. A row has zeros for the units and stages that it lacks."""
    parts = []
    for problem, places in by_problem(rows):
        recipes = Recipes.of([rows[place].recipe for place in places])
        for batch in batches(recipes):
            layouts = Layouts(problem, recipes.take(batch))
            parts.append((np.take(places, batch), step_work(layouts, slowest_candidates(layouts))))

    units = max((len(work.unit_costs) for _, work in parts), default=1)
    stages = max((len(work.stage_counts) for _, work in parts), default=1)
    unit_costs = [Tally(operators=np.zeros(len(rows))) for _ in range(units)]
    stage_counts = np.zeros((stages, units, len(rows)))
    model_counts = np.zeros((units, len(rows)))
    names = [field.name for field in fields(StepWork) if field.name not in BY_UNIT]
    columns = {name: np.zeros(len(rows)) for name in names}

    for places, work in parts:
        for name, column in columns.items():
            column[places] = getattr(work, name)
        for unit, cost in enumerate(work.unit_costs):
            for category, value in cost.items():
                unit_costs[unit].setdefault(category, np.zeros(len(rows)))[places] = value
            model_counts[unit, places] = work.model_counts[unit]
            for stage, counts in enumerate(work.stage_counts):
                stage_counts[stage, unit, places] = counts[unit]

    return StepWork(
        unit_costs=unit_costs,
        stage_counts=[list(counts) for counts in stage_counts],
        model_counts=list(model_counts),
        **columns,
    )
