"""Both models' answers for a list of recipes."""

from collections.abc import Sequence

from autotune.priors.layouts import Layouts
from autotune.priors.memory import fit_probability, peak_bytes
from autotune.priors.time import step_time_s
from autotune.schema.outcome import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe


def predict(problem: Problem, recipes: Sequence[Recipe]) -> dict[Recipe, Prediction]:
    layouts = Layouts(problem, recipes)
    peaks = peak_bytes(problem, layouts)
    columns = step_time_s(problem, layouts), peaks, fit_probability(problem.cluster, peaks)
    return {
        recipe: Prediction(
            step_time_s=time_s,
            tokens_per_s_per_device=problem.tokens_per_s_per_device(time_s),
            peak_bytes=round(peak),
            fit_probability=fits,
        )
        for recipe, time_s, peak, fits in zip(recipes, *(column.tolist() for column in columns), strict=True)
    }
