"""Check what a plug-in declares and returns, before any rule or estimate relies on it."""

from collections.abc import Mapping
from typing import Any

from autotune.schema.errors import nearest
from autotune.schema.plugin_code import BrokenContract
from autotune.schema.recipe import RECIPE_FIELDS, Choice
from autotune.schema.technique import Cost, Technique
from autotune.schema.technique_needs import needs_of

CHANGE_A_MATMUL = ("matmul", "gradients")


def checked_declarations(technique: Technique) -> dict[str, Any]:
    """Return the technique's class attributes but `needs`, as the fields of a `Description`."""
    if not hasattr(technique, "lossy"):
        raise BrokenContract(
            "lossy is missing. Set lossy = True if it changes what is learned, or else False."
        )
    return {
        "name": technique.name,
        "lossy": checked_type("lossy is", technique.lossy, bool),
        "needs_more_steps": checked_type("needs_more_steps is", technique.needs_more_steps, bool),
        "matrices": _checked_matrices(technique),
    }


def checked_type(subject: str, value: Any, *kinds: type) -> Any:
    """Return the value if it has one of the types. The subject begins the message if not."""
    if not isinstance(value, kinds):
        words = {bool: "True or False", type(None): "None"}
        allowed = " or ".join(words.get(kind, f"a {kind.__name__}") for kind in kinds)
        raise BrokenContract(f"{subject} {value!r}, which must be {allowed}.")
    return value


def checked_needs(technique: Technique, cost: Cost) -> tuple[tuple[str, tuple[Choice, ...]], ...]:
    """Return the values that the technique allows for other fields, stated or implied."""
    needs = checked_type("needs is", technique.needs, Mapping)
    others = [field for field in RECIPE_FIELDS if field != "technique"]
    for field, values in needs.items():
        if field not in others:
            meant = nearest(str(field), others)
            advice = f"Did you mean {meant}?" if meant else "docs/reference.md lists them."
            raise BrokenContract(f"needs has {field!r}, which is no other recipe field. {advice}")
        is_listed = isinstance(values, tuple | list | range) and len(values) > 0
        if not is_listed or not all(isinstance(value, Choice) for value in values):
            raise BrokenContract(
                f"needs[{field!r}] is {values!r}, which must be a tuple of the values that it "
                'allows, as in {"tp": (1,)}.'
            )
    allowed = needs_of(technique, cost)
    for field, values in allowed.items():
        if not values:
            raise BrokenContract(
                f"needs[{field!r}] is {needs[field]!r}, which the trainer cannot run with a "
                "technique's own optimizer. Leave that field out."
            )
    return tuple(allowed.items())


def _checked_matrices(technique: Technique) -> tuple[str, ...]:
    matrices: Any = technique.matrices
    is_listed = isinstance(matrices, tuple | list)
    if not is_listed or not all(isinstance(pattern, str) for pattern in matrices):
        raise BrokenContract(
            f'matrices is {matrices!r}, which must be a tuple of patterns, as in ("mlp.*",).'
        )
    for method in CHANGE_A_MATMUL:
        is_given = getattr(type(technique), method) is not getattr(Technique, method)
        if is_given and not matrices:
            raise BrokenContract(
                f"it has {method}() but no matrices, so no layer would use it. "
                'Name them, as in matrices = ("mlp.*",).'
            )
    return tuple(matrices)
