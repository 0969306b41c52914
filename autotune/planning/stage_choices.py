"""Find out what the solver may change in a recipe: what is left open, and can be expressed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations

from autotune.frameworks.legality import fields_read, legal_values
from autotune.frameworks.targets import target_of
from autotune.priors.solver.task import Freedom
from autotune.schema.cluster import Cluster
from autotune.schema.placement import placement_of
from autotune.schema.pools import device_flops_per_s
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Axes, Choice, Recipe
from autotune.schema.stages import STAGE_FIELDS, stages_text

MOST_POOLS_IN_EVERY_ORDER = 3
MOST_SOLVED = 48
# Enough to find the best of a ranking, where the others are not shown.
FEW_SOLVED = 8


@dataclass(frozen=True)
class StageChoices:
    """The choices that a request leaves to the solver."""

    problem: Problem
    axes: Axes
    unasked: bool
    """A field that no axis names is solved too. Otherwise only those that are `auto`."""
    for_trials: bool
    most_solved: int = MOST_SOLVED
    """The most recipes to solve, or half as many on a mixed cluster."""

    def is_open(self, field: str) -> bool:
        """Return whether one of the stages' fields may be solved."""
        axes, framework = self.axes, self.problem.framework
        if axes[field] is None:
            return True
        # Without an export, nothing says that the framework can run other stages than its own.
        if axes[field] or not (self.unasked and target_of(framework)):
            return False
        if field == "stage_recompute":
            return axes["recompute"] is None and not axes["recompute_share"]
        return True

    @property
    def are_any_open(self) -> bool:
        """Whether there is anything to solve."""
        return any(map(self.is_open, STAGE_FIELDS))

    @cached_property
    def pool_orders(self) -> list[tuple[Cluster, ...]]:
        """The orders of the pools that are worth trying. The first is as they are listed."""
        pools = self.problem.cluster.pools
        if len(pools) <= MOST_POOLS_IN_EVERY_ORDER:
            return list(permutations(pools))
        by_speed = tuple(sorted(pools, key=device_flops_per_s))
        # The first stages hold the most micro-batches.
        by_memory = tuple(sorted(pools, key=lambda pool: -pool.memory_bytes))
        return list(dict.fromkeys([pools, by_speed, by_speed[::-1], by_memory]))

    def placed(self, recipe: Recipe) -> list[Recipe]:
        """Return the recipe with the pools in each of those orders that is legal."""
        cluster = self.problem.cluster
        if not (cluster.pools and self.is_open("stage_devices")) or recipe.stage_devices:
            return [recipe]
        recipes = [recipe]
        for order in self.pool_orders[1:]:
            placement = placement_of(replace(cluster, pools=order), recipe.pp, None)
            names = stages_text(name for (name,) in placement)
            if self.allows(recipe, {"stage_devices": names}):
                recipes.append(replace(recipe, stage_devices=names))
        return recipes

    def with_recompute_to_solve(self, recipe: Recipe) -> Recipe:
        """Return a recipe without recompute as one with it, if the solver may choose how much."""
        is_open = self.is_open("stage_recompute") and not self.axes["recompute"]
        if recipe.recompute != "none" or not is_open:
            return recipe
        counts = [min(1, len(chunk)) for chunk in self.problem.chunks(recipe)]
        if self.allows(recipe, {"recompute": "full", "stage_recompute": stages_text(counts)}):
            return replace(recipe, recompute="full")
        return recipe

    def freedom(self, recipe: Recipe) -> Freedom:
        """Return what may change in the recipe, as the rules' answers to some examples show."""
        layers, chunks = self.problem.model.layers, recipe.pp * recipe.vpp
        sizes = [len(chunk) for chunk in self.problem.chunks(recipe)]
        is_stated = recipe.stage_recompute is not None  # its counts hold for these sizes only

        def splits(counts: Sequence[int]) -> bool:
            return self.allows(recipe, {"stage_layers": stages_text(counts)})

        def recomputes(counts: Sequence[int]) -> bool:
            return self.allows(recipe, {"stage_recompute": stages_text(counts)})

        is_open = self.is_open("stage_layers") and recipe.pp > 1 and not is_stated
        moves = is_open and splits(_even(layers, chunks))
        freedom = Freedom(
            layers=moves,
            empty_first=moves and splits([0, *_even(layers, chunks - 1)]),
            empty_last=moves and splits([*_even(layers, chunks - 1), 0]),
            recompute="fixed",
            recompute_none=self._may_recompute_none(recipe),
        )
        if is_stated or not self.is_open("stage_recompute"):
            return freedom
        largest = sizes.index(max(sizes))
        if recomputes([int(chunk == largest) for chunk in range(chunks)]):
            return replace(freedom, recompute="each")
        if recomputes([min(1, size) for size in sizes]):
            return replace(freedom, recompute="one_count")
        return freedom

    def _may_recompute_none(self, recipe: Recipe) -> bool:
        modes = self.axes["recompute"]
        return (not modes or "none" in modes) and self.allows(recipe, {"recompute": "none"})

    def allows(self, recipe: Recipe, changes: Mapping[str, Choice]) -> bool:
        """Return whether these changes leave the recipe legal, and within its target's limits."""
        problem, values = self.problem, recipe.values | dict(changes)
        for field in RECIPE_FIELDS:
            if changes.keys().isdisjoint((field, *self._fields_read[field])):
                continue
            legal = legal_values(problem, field, values, for_trials=self.for_trials, limited=True)
            if not legal.allows(values[field]):
                return False
        return True

    @cached_property
    def _fields_read(self) -> dict[str, tuple[str, ...]]:
        return {field: fields_read(self.problem, field, limited=True) for field in RECIPE_FIELDS}


def _even(layers: int, chunks: int) -> list[int]:
    size, left_over = divmod(layers, chunks)
    return [size + 1] * left_over + [size] * (chunks - left_over)
