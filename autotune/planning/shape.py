"""Find model shapes of the same size that train faster on this hardware."""

from dataclasses import dataclass, replace
from typing import Any

from autotune.frameworks.legality import may_be_advised, why_not_exported
from autotune.planning.estimate import Estimate
from autotune.planning.history import estimator_for
from autotune.planning.nothing_fits import explain_nothing_fits
from autotune.planning.ranker import Ranker
from autotune.planning.set_apart import with_comparable_techniques
from autotune.planning.stage_choices import FEW_SOLVED
from autotune.priors.shapes import SHAPE_FIELDS, similar_shapes
from autotune.schema.errors import BadInput, NothingFits
from autotune.schema.model import Model
from autotune.schema.recipe import RECIPE_FIELDS, Axes, in_order
from autotune.schema.request import Request
from autotune.schema.stages import STAGE_FIELDS
from autotune.schema.tabular import Tabular

# Each shape is searched over the values that so many of the original's best recipes have.
LEADING_RECIPES = 24
SMALLEST_GAIN = 0.005


@dataclass(frozen=True)
class Shape:
    """A model shape with its own best recipe, and how it differs from the original."""

    changes: dict[str, int]
    estimate: Estimate
    gain: float  # in throughput, as a share
    parameter_change: float  # as a share

    def to_json(self) -> dict[str, Any]:
        """Return the shape as --json prints it."""
        model = self.estimate.problem.model
        return {
            "model": {name: getattr(model, name) for name in SHAPE_FIELDS},
            "changes": self.changes,
            "parameters": model.parameters,
            "gain": self.gain,
            **self.estimate.to_json(),
        }


@dataclass(frozen=True)
class Shapes(Tabular):
    """The result of `autotune shape`: the original shape, and the faster ones in order."""

    original: Shape
    faster: list[Shape]
    shapes_scored: int
    notes: tuple[str, ...] = ()
    """What the user should know of how the settings and `search.history` were read."""

    def to_json(self) -> dict[str, Any]:
        """Return the document that `shape --json` prints."""
        return {
            "shapes_scored": self.shapes_scored,
            "original": self.original.to_json(),
            "shapes": [proposal.to_json() for proposal in self.faster],
        }


def shape(request: Request) -> Shapes:
    """Return the similar shapes that are faster. Raise NothingFits if the original does not fit."""
    request = with_comparable_techniques(request)
    problem = request.problem
    if problem.model.architecture:
        raise BadInput(
            f"`autotune shape` changes the flat model.* keys, and {problem.model.name} is a "
            f"{problem.model.architecture}, which they do not describe. Plan each size that you "
            "consider, as with model.layers= and model.hidden=."
        )
    likely = request.search.likely_to_fit
    ranker = replace(Ranker.for_plan(request), most_solved=FEW_SOLVED)
    notes = list(request.notes)
    estimator = estimator_for(request, notes.append)
    ranking = ranker.rank(problem, request.axes, likely, estimator)
    likely = ranking.probability_to_recommend(request.search)
    leading = ranking.fastest_first(likely)[:LEADING_RECIPES]
    if not len(leading):
        raise NothingFits(explain_nothing_fits(request, ranker))
    best = Estimate.of(ranking, leading[0])
    if reason := why_not_exported(request, best.recipe):
        notes.append(f"This recipe has no export. {reason}")

    recipes = ranking.recipes.take(leading)
    axes: Axes = {field: in_order(recipes.values_of(field)) for field in RECIPE_FIELDS}
    if request.axes["vpp"] is None:
        axes["vpp"] = None  # another depth splits into other chunks
    for field in STAGE_FIELDS:  # another shape has other stages, if this one needs its own at all
        is_solved = getattr(best.recipe, field) is not None
        axes[field] = request.axes[field] or (None if is_solved else (None,))

    def fastest_for(model: Model) -> Estimate | None:
        try:
            ranking = ranker.rank(replace(problem, model=model), axes, likely, estimator)
        except BadInput:
            return None
        rows = ranking.fastest_first(likely)
        return Estimate.of(ranking, rows[0]) if len(rows) else None

    models = similar_shapes(problem.model)
    faster = []
    for estimate in filter(None, map(fastest_for, models)):
        if may_be_advised(estimate.problem, estimate.recipe, instead_of=(problem, best.recipe)):
            proposal = _compared(estimate, best)
            # Being smaller is not a gain.
            if proposal.gain + min(0, proposal.parameter_change) >= SMALLEST_GAIN:
                faster.append(proposal)
    return Shapes(
        original=_compared(best, best),
        faster=_worth_their_changes(faster)[: request.plan.top],
        shapes_scored=len(models),
        notes=tuple(notes),
    )


def _compared(estimate: Estimate, original: Estimate) -> Shape:
    model, original_model = estimate.problem.model, original.problem.model
    sizes = {name: getattr(model, name) for name in SHAPE_FIELDS}
    return Shape(
        changes={
            name: size for name, size in sizes.items() if size != getattr(original_model, name)
        },
        estimate=estimate,
        gain=original.prediction.step_time_s / estimate.prediction.step_time_s - 1,
        parameter_change=model.parameters / original_model.parameters - 1,
    )


def _worth_their_changes(shapes: list[Shape]) -> list[Shape]:
    """Return the fastest shape for each set of changed fields, the fastest first.

    A shape is left out unless it beats every one that changes only some of its fields.
    """
    slowest_first = reversed(_fastest_first(shapes))
    fastest = {frozenset(proposal.changes): proposal for proposal in slowest_first}
    worthwhile = []
    for fields, proposal in fastest.items():
        simpler = (other for fewer, other in fastest.items() if fewer < fields)
        if all(proposal.gain >= other.gain + SMALLEST_GAIN for other in simpler):
            worthwhile.append(proposal)
    return _fastest_first(worthwhile)


def _fastest_first(shapes: list[Shape]) -> list[Shape]:
    return sorted(shapes, key=lambda proposal: -proposal.gain)
