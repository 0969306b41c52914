"""Find the edit of the fewest keys after which a run safely fits, with the same global batch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autotune.inputs.commands.explained import Explained
from autotune.inputs.commands.stacks import edited
from autotune.inputs.commands.trainer.stack import TrainerStack
from autotune.planning.edit_variants import (
    Variant,
    lossless_variants,
    lossy_variants,
    on_more_devices,
)
from autotune.planning.estimate import Estimate
from autotune.planning.ranker import Ranker
from autotune.planning.ranking import Estimator, Ranking
from autotune.priors.columns import Recipes
from autotune.priors.uncertainty import SAFE
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, SIMPLEST, Axes, Recipe
from autotune.schema.tuned import Edit

IN_THE_SETTINGS = "the settings"
SEARCHED_FIELDS = (
    *("micro_batch", "recompute", "fused_loss", "zero", "offload", "tp", "cp", "pp", "ep"),
    *("sequence_parallel", "sync_each_batch", "sharded_loading"),
)
# A change to a searched field may rule out the run's value of these, which are then turned off.
YIELDING_FIELDS = (
    *("vpp", "pp_schedule", "stage_layers", "stage_recompute", "tp_overlap", "shard_group"),
    *("recompute_share", "recompute_modules", "offload_share", "loss_kernel", "expert_tp"),
    *("attention_kernel", "master_weights", "grad_dtype", "collective_dtype"),
)
MOST_CHANGED_FIELDS = 5
MOST_EDITS_WRITTEN = 6  # Each reads the user's files again.
NOTABLE_GAIN = 0.05
MOST_KEYS_FOR_SPEED = 3  # `plan` gives the fastest recipe, however many keys it takes.


@dataclass(frozen=True)
class Fix:
    """A fix is the edits to a run, with the estimate of the run that they give."""

    edits: tuple[Edit, ...]
    estimate: Estimate
    consequence: str | None = None
    """How it changes what is learned, if it does."""

    def to_json(self) -> dict[str, Any]:
        """Return the fix as --json prints it."""
        return {
            "edits": [edit.to_json() for edit in self.edits],
            "edit_places": [edit.place for edit in self.edits],
            "changes_training": self.consequence,
            "estimate": self.estimate.to_json(),
        }


class Fixes(NamedTuple):
    """These are the ways to make a run fit. Any may be absent."""

    smallest: Fix | None = None
    faster: Fix | None = None
    """One that changes more keys than the smallest, and is notably faster."""
    on_more_devices: Fix | None = None
    """One that keeps what is learned, if none on these devices does."""

    def to_json(self) -> dict[str, Any]:
        """Return the keys that they add to the document of `explain`."""
        fixes = {
            "fix": self.smallest,
            "faster_fix": self.faster,
            "fix_on_more_devices": self.on_more_devices,
        }
        return {key: fix.to_json() if fix else None for key, fix in fixes.items()}


class _Candidate(NamedTuple):
    changes: int
    variant: Variant
    recipe: Recipe
    """It lacks the fields that a command's variant sets through its own keys."""
    estimate: Estimate


class EditSearch:
    """This searches the edits of one run. The estimator says how likely each is to fit."""

    def __init__(
        self,
        explained: Explained,
        problem: Problem,
        recipe: Recipe,
        estimator: Estimator,
    ) -> None:
        self._explained, self._stack = explained, explained.stack
        self._problem, self._recipe, self._estimator = problem, recipe, estimator
        self._ranker = Ranker.for_plan(explained.request)
        self._axes = self._open_axes()

    def fixes(self) -> Fixes:
        """Return the smallest edit. It changes what is learned only if no other fits."""
        if found := self._fixes_with(Variant(self._problem)):
            return _smallest_and_faster(found)
        lossy = map(self._fixes_with, lossy_variants(self._problem, self._recipe, self._stack))
        larger = map(self._fixes_with, on_more_devices(self._problem))
        fixes = _smallest_and_faster(next(filter(None, lossy), []))
        on_more = _smallest_and_faster(next(filter(None, larger), []))
        return fixes._replace(on_more_devices=on_more.smallest)

    def _open_axes(self) -> Axes:
        recipe = self._recipe
        editable = self._stack.read().editable if self._stack else set(RECIPE_FIELDS)
        axes: Axes = {field: (getattr(recipe, field),) for field in RECIPE_FIELDS}
        for field in YIELDING_FIELDS:
            if field in editable or field == "master_weights":  # which comes with sharding
                values = (getattr(recipe, field), getattr(SIMPLEST, field))
                axes[field] = tuple(dict.fromkeys(values))
        axes |= {field: None for field in SEARCHED_FIELDS if field in editable}
        if axes["micro_batch"] is None:
            axes["micro_batch"] = tuple(range(1, recipe.micro_batch + 1))
        if self._explained.recipe and self._explained.recipe.fused_loss != recipe.fused_loss:
            axes["fused_loss"] = (recipe.fused_loss,)  # The log shows that its key has no effect.
        return axes

    def _fixes_with(self, variant: Variant) -> list[Fix]:
        candidates = [
            candidate
            for lossless in lossless_variants(variant, self._recipe, self._stack)
            for candidate in self._candidates(lossless)
        ]
        candidates.sort(key=lambda found: (found.changes, -found.estimate.tokens_per_s))
        fixes: list[Fix] = []
        for candidate in candidates:
            # A stack refuses a change that it has no key for.
            with suppress(BadInput):
                edits = self._edits(candidate.variant, candidate.recipe)
                fixes.append(Fix(edits, candidate.estimate, variant.consequence))
            if len(fixes) == MOST_EDITS_WRITTEN:
                break
        return fixes

    def _candidates(self, variant: Variant) -> Iterator[_Candidate]:
        """Yield the fastest safe recipe for each set of changed fields, among the smallest sets."""
        pinned = {} if self._stack else variant.fields
        axes = self._axes | {field: (value,) for field, value in pinned.items()}
        try:
            recipes = self._ranker.space(variant.problem, axes).recipes
        except BadInput:
            return
        if self._stack and "zero" in variant.fields:
            recipes = recipes.take(recipes.rows_with({"zero": variant.fields["zero"]}))
        differs = self._differences(recipes)
        counts = differs.sum(axis=1)
        own_changes = (
            len(variant.switches) + len(variant.tool_settings) if self._stack else len(variant.job)
        )
        most_count = MOST_CHANGED_FIELDS
        for count in np.unique(counts):
            if count > most_count:
                return
            rows = np.flatnonzero(counts == count)
            changed = recipes.take(rows).with_values(variant.fields)
            ranking = Ranking(variant.problem, changed, self._estimator(variant.problem, changed))
            safe = ranking.fastest_first(SAFE)
            if len(safe):  # One more field may yet be fewer keys, or much faster.
                most_count = min(most_count, count + 1)
            _, firsts = np.unique(differs[rows[safe]], axis=0, return_index=True)
            for row in safe[firsts]:
                estimate = Estimate.of(ranking, row)
                yield _Candidate(count + own_changes, variant, recipes[rows[row]], estimate)

    def _differences(self, recipes: Recipes) -> np.ndarray:
        """Return whether each recipe differs from the run's, with a column for each field."""
        same = [recipes.have(field, getattr(self._recipe, field)) for field in RECIPE_FIELDS]
        return ~np.stack([np.broadcast_to(column, len(recipes)) for column in same], axis=1)

    def _edits(self, variant: Variant, recipe: Recipe) -> tuple[Edit, ...]:
        changes = recipe.changes_from(replace(self._recipe, extra=()))
        stack, stated = self._stack, self._explained.recipe
        if stack is None:
            return self._edits_of_settings(variant, changes)
        baseline = self._explained.request.baseline
        assert baseline is not None and stated is not None, "a command is its own baseline"
        baseline = replace(baseline, extra=())
        draft = edited(stack, Path(), variant.problem, baseline, Recipe.of(stated.values | changes))
        for name, value in variant.switches.items():
            stack.set_switch(draft, name, stack.switch_value(name), value)
        if isinstance(stack, TrainerStack):
            for name, value in variant.tool_settings.items():
                stack.change_setting(draft, name, value)
        places = [edit.place for edit in draft.edits]
        return tuple(sorted(draft.edits, key=lambda edit: places.index(edit.place)))

    def _edits_of_settings(self, variant: Variant, changes: dict[str, Any]) -> tuple[Edit, ...]:
        sections = (("job", self._problem.job, variant.job), ("recipe", self._recipe, changes))
        return tuple(
            Edit(key=f"{section}.{name}", old=getattr(old, name), new=value, place=IN_THE_SETTINGS)
            for section, old, values in sections
            for name, value in values.items()
        )


def _smallest_and_faster(fixes: list[Fix]) -> Fixes:
    if not fixes:
        return Fixes()
    smallest = min(fixes, key=lambda fix: (len(fix.edits), -fix.estimate.tokens_per_s))
    few_keys = [fix for fix in fixes if len(fix.edits) <= len(smallest.edits) + MOST_KEYS_FOR_SPEED]
    fastest = max(few_keys, key=lambda fix: fix.estimate.tokens_per_s)
    gain = fastest.estimate.tokens_per_s / smallest.estimate.tokens_per_s - 1
    return Fixes(smallest, fastest if gain >= NOTABLE_GAIN else None)
