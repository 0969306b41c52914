"""What is expected of each candidate before any trial, in the form that the search learns on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from autotune.priors.columns import Grid, Indices, Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.time.step import TIME_CATEGORIES
from autotune.priors.uncertainty import memory_error, uncertainty_of
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST, Choice
from autotune.search.regression import Array

MODEL_PREFIX = "model."


@dataclass(frozen=True, kw_only=True)
class Prior:
    """One row a candidate. The errors are standard deviations of log(measured / predicted)."""

    grid: Grid
    speed: Array  # tokens/s/device, or anything positive of which more is better
    time_shares: Array  # of the step, one column a category
    time_error: Array
    peak_bytes: Array
    limit_bytes: Array
    fullness: Array  # it fits while this is below 1
    state_share: Array  # of the peak: weights, gradients and optimizer state
    memory_error: Array
    offload_fit_probability: Array

    def __len__(self) -> int:
        return len(self.grid)

    @classmethod
    def of(cls, problem: Problem, recipes: Recipes, model_axes: Sequence[str] = ()) -> "Prior":
        estimates, ones = estimate_recipes(problem, recipes, itemised=True), np.ones(len(recipes))
        for name in model_axes:
            only = np.zeros(len(recipes), np.intp)
            recipes = recipes.with_field(MODEL_PREFIX + name, [getattr(problem.model, name)], only)
        return cls(
            grid=recipes,
            speed=problem.tokens_per_s_per_device(estimates.step_time_s),
            time_shares=estimates.time_shares,
            time_error=ones * uncertainty_of(problem, replace(SIMPLEST, precision="bf16")).error,
            peak_bytes=estimates.reserved_bytes,
            limit_bytes=ones * problem.cluster.memory_bytes,
            fullness=estimates.fullness,
            state_share=estimates.state_share,
            memory_error=ones * memory_error(problem, state_share=0),
            offload_fit_probability=estimates.offload_fit_probability,
        )

    @classmethod
    def from_estimates(
        cls,
        candidates: Sequence[Mapping[str, Choice]],
        speeds: Sequence[float],
        *,
        peaks_bytes: Sequence[float] | None = None,
        limit_bytes: float | None = None,
        time_error: float = 0.2,
        memory_error: float = 0.2,
    ) -> "Prior":
        """For any study: each candidate's parameters, with your own estimates of it."""
        if not candidates or any(each.keys() != candidates[0].keys() for each in candidates):
            raise BadInput("There must be candidates, and each must name the same parameters.")
        if (peaks_bytes is None) != (limit_bytes is None):
            raise BadInput("peaks_bytes and limit_bytes go together. Give both or neither.")
        ones = np.ones(len(candidates))
        peaks = ones if peaks_bytes is None else _estimates("peaks_bytes", peaks_bytes, len(ones))
        limit = 2.0**53 if limit_bytes is None else limit_bytes
        require_positive(
            "prior", limit_bytes=limit, time_error=time_error, memory_error=memory_error
        )
        return cls(
            grid=Grid.of_rows(candidates),
            speed=_estimates("speeds", speeds, len(ones)),
            time_shares=np.zeros((len(ones), len(TIME_CATEGORIES)), np.float32),
            time_error=time_error * ones,
            peak_bytes=peaks,
            limit_bytes=limit * ones,
            fullness=peaks / limit,
            state_share=0 * ones,
            memory_error=memory_error * ones,
            offload_fit_probability=ones,
        )

    @classmethod
    def joined(cls, parts: Sequence["Prior"]) -> "Prior":
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in ARRAYS
        }
        return cls(grid=Grid.joined([part.grid for part in parts]), **columns)

    def with_overhead(self, overhead_bytes: int) -> "Prior":
        """The search learns ratios, so it could not learn a constant that dwarfs the tensors."""
        peak_bytes = self.peak_bytes + overhead_bytes
        return replace(
            self,
            peak_bytes=peak_bytes,
            fullness=self.fullness + overhead_bytes / self.limit_bytes,
            state_share=self.state_share * self.peak_bytes / peak_bytes,
        )

    def take(self, rows: Indices) -> "Prior":
        return Prior(
            grid=self.grid.take(rows), **{name: getattr(self, name)[rows] for name in ARRAYS}
        )


ARRAYS = tuple(field.name for field in fields(Prior) if field.name != "grid")


def _estimates(name: str, values: Sequence[float], count: int) -> Array:
    array = np.array(values, float)
    if array.shape != (count,) or not np.all(np.isfinite(array) & (array > 0)):
        raise BadInput(
            f"{name} must hold a number greater than 0 for each of the {count:,} candidates."
        )
    return array
