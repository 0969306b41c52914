"""A pairwise covering set is a few cases that hold every pair of levels that a full grid holds.

Levels are read from the recipe that really runs, and not from a case's names. So `tp` beside `ep`,
which turns on sequence parallelism, does not count as `tp` alone, and ZeRO with no second rank does
not count as sharding.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import pytest

from autotune.schema.errors import BadInput
from autotune.schema.recipe import SIMPLEST

COVERS = Path(__file__).with_name("covers")

# These are the recipe fields of each factor. A case has one level of each factor, or none where all
# the factor's fields have their defaults.
FACTORS = {
    "tensor": ("tp", "sequence_parallel"),
    "context": ("cp",),
    "pipeline": ("pp", "vpp", "pp_schedule"),
    "experts": ("ep",),
    "sharding": ("zero", "shard_group", "secondary_shard_group"),
    "recompute": ("recompute", "recompute_share", "attention_kernel"),
    "offload": ("offload",),
    "loss": ("fused_loss",),
    "norm": ("fused_norm",),
    "update": ("optimizer_in_backward",),
    "compile": ("compile",),
    "numerics": ("precision", "scaling", "grad_dtype", "master_weights", "optimizer"),
}


class Case(NamedTuple):
    """A case names a grid's model and some of its settings, on a number of ranks."""

    model: str
    ranks: int
    settings: tuple[str, ...]  # where two set the same field, the later one wins

    def __str__(self):
        return "-".join([self.model, f"{self.ranks}ranks", *self.settings])


def levels_of(model_name, problem, recipe, factors):
    """Return each factor's level in a run."""
    levels = {"model": model_name}
    for factor, fields in factors.items():
        changed = [name for name in fields if getattr(recipe, name) != getattr(SIMPLEST, name)]
        if changed:
            levels[factor] = ",".join(f"{name}={getattr(recipe, name)}" for name in changed)
    stage_ranks = problem.cluster.devices // recipe.pp
    # Sharding and expert parallelism take other paths when ranks are left for data parallelism.
    if stage_ranks // recipe.tp > (recipe.shard_group or 1):
        levels["sharding"] = levels.get("sharding", "zero=0") + " with dp"
    if recipe.ep > 1 and stage_ranks > max(recipe.ep, recipe.tp):
        levels["experts"] += " with dp"
    return levels


@dataclass(frozen=True, eq=False)
class Grid:
    """A grid lists cases in full, and has a covering set stored under its name in covers/."""

    name: str
    models: dict  # by name
    settings: dict  # recipe fields, by name
    build: Callable
    """It turns a model, ranks and recipe fields into a problem and a recipe, or raises BadInput."""
    listed: Callable
    """It yields the full grid's cases, illegal ones too."""
    focus: tuple[str, ...] = ()
    """Where a case has levels of these factors, only the pairs with one of them count."""
    factors: dict = field(default_factory=lambda: FACTORS)
    quick: int = 0
    """How many of the covering set's cases run without --heavy."""

    def run_of(self, case):
        """Return the case's problem and recipe."""
        return self.build(self.models[case.model], case.ranks, self.fields_of(case.settings))

    def fields_of(self, settings):
        """Return the recipe fields of the named settings together."""
        fields = {}
        for name in settings:
            fields |= self.settings[name]
        return fields

    @cache  # noqa: B019 (grids live as long as the process)
    def pairs_of(self, case):
        """Return the pairs of levels that the case checks. An illegal case checks none."""
        try:
            levels = levels_of(case.model, *self.run_of(case), self.factors)
        except BadInput:
            return frozenset()
        pairs = itertools.combinations(sorted(levels.values()), 2)
        in_focus = {levels[factor] for factor in self.focus if factor in levels}
        return frozenset(pair for pair in pairs if not in_focus or in_focus.intersection(pair))

    def pairs_in(self, cases):
        return set().union(*map(self.pairs_of, cases))

    @cached_property
    def full(self):
        """Return the full grid's legal cases."""
        return [case for case in dict.fromkeys(self.listed()) if self.pairs_of(case)]

    @property
    def path(self):
        return COVERS / f"{self.name}.txt"

    @property
    def cover(self):
        """Return the cases of the stored covering set."""
        lines = self.path.read_text().splitlines()
        rows = [line.split() for line in lines if not line.startswith("#")]
        return [Case(model, int(ranks), tuple(settings)) for model, ranks, *settings in rows]

    def params(self):
        """Return pytest's parameters: the covering set, and for --exhaustive the other cases."""
        marks = {case: [pytest.mark.heavy] for case in self.cover}
        marks |= {case: [] for case in self._quick_cases()}
        marks |= {
            case: [pytest.mark.heavy, pytest.mark.exhaustive]
            for case in self.full
            if case not in marks
        }
        return [pytest.param(case, id=str(case), marks=marks[case]) for case in marks]

    def _quick_cases(self):
        """Return the cases that run without --heavy: cheap ones that add the most settings."""
        cheap = [case for case in self.cover if case.ranks <= 2 and "compile" not in case.settings]
        chosen, named = [], set()
        for _ in range(self.quick):
            chosen.append(max(cheap, key=lambda case: len(set(case.settings) - named)))
            named.update(chosen[-1].settings)
        return chosen


def seeds(*, quick, heavy, exhaustive):
    """Return pytest's parameters for a test that repeats, as with random draws.

    Each argument is the number of seeds that such a run of the suite has in all.
    """
    is_heavy, is_exhaustive = pytest.mark.heavy, pytest.mark.exhaustive
    return [
        *range(quick),
        *(pytest.param(seed, marks=is_heavy) for seed in range(quick, heavy)),
        *(pytest.param(seed, marks=[is_heavy, is_exhaustive]) for seed in range(heavy, exhaustive)),
    ]
