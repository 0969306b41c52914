"""Shapes of the same size that train faster on this hardware."""

from dataclasses import dataclass, replace
from typing import Any

from autotune.frameworks.legality import may_be_advised
from autotune.planning.estimate import Estimate
from autotune.planning.nothing_fits import explain_nothing_fits
from autotune.planning.ranking import rank
from autotune.priors.shapes import SHAPE_FIELDS, similar_shapes
from autotune.schema.errors import BadInput, NothingFits
from autotune.schema.model import Model
from autotune.schema.recipe import RECIPE_FIELDS, Axes, in_order
from autotune.schema.request import Request

LEADING_RECIPES = 24  # each shape is searched over the values that these have
SMALLEST_GAIN = 0.005


@dataclass(frozen=True)
class Shape:
    changes: dict[str, int]
    estimate: Estimate  # with its own best recipe
    gain: float  # in tokens a second
    parameter_change: float

    def to_json(self) -> dict[str, Any]:
        model = self.estimate.problem.model
        return {
            "model": {name: getattr(model, name) for name in SHAPE_FIELDS},
            "changes": self.changes,
            "parameters": model.parameters,
            "gain": self.gain,
            **self.estimate.to_json(),
        }


@dataclass(frozen=True)
class Shapes:
    original: Shape
    faster: list[Shape]  # fastest first
    shapes_scored: int

    def to_json(self) -> dict[str, Any]:
        shapes = [each.to_json() for each in self.faster]
        return {
            "shapes_scored": self.shapes_scored,
            "original": self.original.to_json(),
            "shapes": shapes,
        }


def shape(request: Request) -> Shapes:
    problem, likely = request.problem, request.search.likely_to_fit
    ranking = rank(problem, request.axes, likely, own_command=request.trainer.is_command)
    leading = ranking.fastest_first(likely)[:LEADING_RECIPES]
    if not len(leading):
        raise NothingFits(explain_nothing_fits(request))
    best, recipes = Estimate.of(ranking, leading[0]), ranking.recipes.take(leading)
    axes: Axes = {field: in_order(recipes.values_of(field)) for field in RECIPE_FIELDS}
    if request.axes["vpp"] is None:
        axes["vpp"] = None  # another depth splits into other chunks

    models = similar_shapes(problem.model)
    priced = (_priced(model, best, axes, likely, request.trainer.is_command) for model in models)
    shapes = sorted(filter(None, priced), key=lambda each: -each.gain)
    return Shapes(
        Shape({}, best, 0.0, 0.0), _worth_their_changes(shapes, request.plan.top), len(models)
    )


def _priced(
    model: Model, best: Estimate, axes: Axes, likely: float, own_command: bool
) -> Shape | None:
    original = best.problem.model
    try:
        ranking = rank(replace(best.problem, model=model), axes, likely, own_command=own_command)
    except BadInput:
        return None
    for row in ranking.fastest_first(likely)[:1]:
        estimate = Estimate.of(ranking, row)
        if not may_be_advised(
            estimate.problem, estimate.recipe, instead_of=(best.problem, best.recipe)
        ):
            return None
        gain = best.prediction.step_time_s / estimate.prediction.step_time_s - 1
        parameter_change = model.parameters / original.parameters - 1
        if gain + min(0, parameter_change) >= SMALLEST_GAIN:  # being smaller is not a gain
            changes = {
                name: size
                for name in SHAPE_FIELDS
                if (size := getattr(model, name)) != getattr(original, name)
            }
            return Shape(changes, estimate, gain, parameter_change)
    return None


def _worth_their_changes(shapes: list[Shape], top: int) -> list[Shape]:
    """The fastest for each set of changed fields, if it beats every shape that changes only some of them."""
    fastest = {frozenset(each.changes): each for each in reversed(shapes)}
    worthy = [
        each
        for fields, each in fastest.items()
        if all(
            each.gain >= other.gain + SMALLEST_GAIN
            for fewer, other in fastest.items()
            if fewer < fields
        )
    ]
    return sorted(worthy, key=lambda each: -each.gain)[:top]
