"""Choose the recipe to export: a plan's best, unless the framework would warn of it."""

from dataclasses import replace

from autotune.frameworks.cautions import Caution, WayOut
from autotune.frameworks.legality import unlaunchable
from autotune.frameworks.targets import Target
from autotune.planning.estimate import Estimate
from autotune.planning.plan import plan
from autotune.schema.errors import BadInput
from autotune.schema.recipe import as_typed
from autotune.schema.request import Request
from autotune.schema.units import rounded


def without_cautions(request: Request, target: Target) -> tuple[Estimate, list[str]]:
    """Return the best recipe that avoids all the cautions that the settings let it, with notes."""
    planned = plan([request])
    best, notes = planned.answers[0], list(planned.notes)
    for caution in target.cautions:
        if not caution.applies(best.problem, best.recipe):
            continue
        others = [_best_within(request, way_out, best) for way_out in caution.ways_out]
        if found := [other for other in others if other]:
            request, other = max(found, key=lambda pair: _speed(pair[1]))
            # The search is not exhaustive, so a narrower one may find a faster recipe.
            if _speed(best) > _speed(other):
                notes.append(_note(caution, best, other))
            best = other
    return best, notes


def _best_within(
    request: Request, way_out: WayOut, warned: Estimate
) -> tuple[Request, Estimate] | None:
    """Return the narrowed request with its best recipe, if it has one that fits as well."""
    axes = dict(request.axes)
    for field, values in way_out.items():
        asked = axes[field]
        axes[field] = tuple(value for value in values if not asked or value in asked)
        if not axes[field]:
            return None
    narrowed = replace(request, axes=axes)
    try:
        best = plan([narrowed]).answers[0]
    except BadInput:
        return None
    if best.fit not in ("fits", warned.fit) or unlaunchable(best.problem, best.recipe):
        return None
    return narrowed, best


def _speed(estimate: Estimate) -> float:
    return estimate.prediction.tokens_per_s_per_device


def _note(caution: Caution, warned: Estimate, chosen: Estimate) -> str:
    changes = warned.recipe.changes_from(chosen.recipe)
    settings = " ".join(f"recipe.{field}={as_typed(value)}" for field, value in changes.items())
    return (
        f"{caution.sentence} So the export passes over a recipe that is predicted at "
        f"{rounded(_speed(warned))} tokens/s/device. To export that one, add {settings}."
    )
