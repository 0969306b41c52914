"""The prior is what is expected of each candidate before any trial."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from autotune.priors.causes import MEMORY_SCENARIOS, TIME_SCENARIOS, effects_of
from autotune.priors.columns import Grid, Indices, Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.time.step import TIME_CATEGORIES
from autotune.priors.uncertainty import memory_error, uncertainty_of
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST, Choice
from autotune.search.regression import Array

MODEL_PREFIX = "model."
NO_LIMIT_BYTES = 2.0**53
BF16_RECIPE = replace(SIMPLEST, precision="bf16")
NO_EFFECTS = np.empty(0)
EFFECTS = {"time_effects": TIME_SCENARIOS, "memory_effects": MEMORY_SCENARIOS}


@dataclass(frozen=True, kw_only=True)
class Prior:
    """A prior holds the estimates that a search starts from, with one row for each candidate.

    The errors are standard deviations of log(measured / predicted).
    """

    grid: Grid
    """Each candidate's parameters."""
    speed: Array
    """Tokens/s/device, or anything positive of which more is better."""
    time_shares: Array
    """The shares of the step's time, with one column for each category."""
    time_error: Array
    peak_bytes: Array
    limit_bytes: Array
    fullness: Array
    """The memory use, as a share of the capacity. A candidate fits while this is below 1."""
    state_share: Array
    """The share of the peak that is weights, gradients and optimizer state."""
    memory_error: Array
    offload_fit_probability: Array
    """The chance that what is offloaded fits on the host and the disk."""
    time_effects: Array = field(default_factory=lambda: NO_EFFECTS)
    """The share by which the step would be longer, with a column for each of TIME_SCENARIOS."""
    memory_effects: Array = field(default_factory=lambda: NO_EFFECTS)
    """The share by which more memory would be needed, with one for each of MEMORY_SCENARIOS."""

    def __post_init__(self) -> None:
        # A prior that does not come from the cost model knows of no hidden cause.
        for name, scenarios in EFFECTS.items():
            if getattr(self, name) is NO_EFFECTS:
                object.__setattr__(self, name, np.zeros((len(self), len(scenarios)), np.float32))

    def __len__(self) -> int:
        return len(self.grid)

    @classmethod
    def of(cls, problem: Problem, recipes: Recipes, model_axes: Sequence[str] = ()) -> "Prior":
        """Return the cost model's prior for the recipes.

        Each model field in `model_axes` becomes a parameter, so that several models can be joined.
        """
        estimates = estimate_recipes(problem, recipes, itemised=True)
        time_effects, memory_effects = effects_of(problem, recipes, estimates)
        # What waiting for links or for the host adds to this is learned cause by cause.
        compute_error = uncertainty_of(problem, BF16_RECIPE, transfer_share=0, launch_share=0).error
        ones = np.ones(len(recipes))
        first_value = np.zeros(len(recipes), np.intp)
        for name in model_axes:
            values = [getattr(problem.model, name)]
            recipes = recipes.with_field(MODEL_PREFIX + name, values, first_value)
        return cls(
            grid=recipes,
            speed=problem.tokens_per_s_per_device(estimates.step_time_s),
            time_shares=estimates.time_shares,
            time_error=ones * compute_error,
            peak_bytes=estimates.reserved_bytes,
            limit_bytes=ones * problem.cluster.most_memory_bytes,
            fullness=estimates.memory_use,
            state_share=estimates.state_share,
            memory_error=ones * memory_error(problem, state_share=0),
            offload_fit_probability=estimates.offload_fit_probability,
            time_effects=time_effects,
            memory_effects=memory_effects,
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
        """Return a prior for any study, from each candidate's parameters and your own estimates."""
        if not candidates or any(params.keys() != candidates[0].keys() for params in candidates):
            raise BadInput("There must be candidates, and each must name the same parameters.")
        if (peaks_bytes is None) != (limit_bytes is None):
            raise BadInput("peaks_bytes and limit_bytes go together. Give both or neither.")
        ones = np.ones(len(candidates))
        peaks = ones if peaks_bytes is None else _estimates("peaks_bytes", peaks_bytes, len(ones))
        limit = NO_LIMIT_BYTES if limit_bytes is None else limit_bytes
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
            state_share=np.zeros(len(ones)),
            memory_error=memory_error * ones,
            offload_fit_probability=ones,
        )

    @classmethod
    def joined(cls, parts: Sequence["Prior"]) -> "Prior":
        """Return one prior with the rows of all the parts, in their order."""
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in ARRAYS
        }
        return cls(grid=Grid.joined([part.grid for part in parts]), **columns)

    def with_overhead(self, overhead_bytes: int | Array) -> "Prior":
        """Return the prior with these bytes added to the peaks.

        The search learns ratios, so it could not learn a constant that dwarfs the tensors.
        """
        peak_bytes = self.peak_bytes + overhead_bytes
        tensor_share = self.peak_bytes / peak_bytes
        return replace(
            self,
            peak_bytes=peak_bytes,
            fullness=self.fullness + overhead_bytes / self.limit_bytes,
            state_share=self.state_share * tensor_share,
            memory_effects=self.memory_effects * tensor_share[:, None].astype(np.float32),
        )

    def take(self, rows: Indices) -> "Prior":
        """Return the prior of these rows alone."""
        columns = {name: getattr(self, name)[rows] for name in ARRAYS}
        return Prior(grid=self.grid.take(rows), **columns)


ARRAYS = tuple(column.name for column in fields(Prior) if column.name != "grid")


def _estimates(name: str, values: Sequence[float], count: int) -> Array:
    """Return the values as an array. Raise BadInput unless they are `count` positive numbers."""
    array = np.array(values, float)
    if array.shape != (count,) or not np.all(np.isfinite(array) & (array > 0)):
        raise BadInput(
            f"{name} must hold a number greater than 0 for each of the {count:,} candidates."
        )
    return array
