"""These rules say which recipes are legal in any framework. `legal.py` says what a rule is.

They are written in `fields/`. A field that has no rule there may have any value of its type.
"""

from typing import Literal, get_args, get_origin, get_type_hints

from autotune.rules.fields import (
    attention,
    collectives,
    experts,
    kernels,
    muon,
    parallelism,
    plugins,
    precision,
    sharding,
    stages,
)
from autotune.rules.fields.table import Rule
from autotune.rules.legal import Legal
from autotune.schema.recipe import RECIPE_FIELDS, Recipe

_WRITTEN_RULES = (
    plugins.RULES
    | parallelism.RULES
    | stages.RULES
    | experts.RULES
    | sharding.RULES
    | kernels.RULES
    | attention.RULES
    | muon.RULES
    | precision.RULES
    | collectives.RULES
)


def _any_value_of(field: str) -> Rule:
    """Return the rule that allows every value of the field's type."""
    kind = get_type_hints(Recipe)[field]
    assert kind is bool or get_origin(kind) is Literal, f"recipe.{field} needs a rule"
    legal = Legal((False, True) if kind is bool else get_args(kind))
    return lambda problem: legal


RULES = {field: _WRITTEN_RULES.get(field) or _any_value_of(field) for field in RECIPE_FIELDS}
