"""These functions decide which words are in a recipe's short name, and put them in order."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from autotune.schema.recipe_fields import Choice, Declaration

if TYPE_CHECKING:
    from autotune.schema.recipe import Recipe

RecipeTest = Callable[["Recipe"], bool]
ShownTest = Callable[["Recipe", "Recipe"], bool]
"""It says whether a word appears, given the recipe and the framework's default recipe."""


def field_words(
    recipe: "Recipe", default: "Recipe", declarations: Mapping[str, Declaration]
) -> list[str]:
    """Return the words for the recipe's fields, in their order. Some may be empty."""
    words: dict[str, str] = {}
    for name, declared in declarations.items():
        if not _is_shown(name, declared, recipe, default):
            continue
        word = declared.label.word(getattr(recipe, name))
        if declared.refines is None:
            words[name] = word
        elif declared.refines in words:
            words[declared.refines] += word
    names = sorted(words, key=lambda name: declarations[name].label.place)
    return [words[name] for name in names]


def _is_shown(name: str, declared: Declaration, recipe: "Recipe", default: "Recipe") -> bool:
    shown = declared.label.shown
    if callable(shown):
        return shown(recipe, default)
    if shown == "when_not_default":
        return bool(getattr(recipe, name) != getattr(default, name))
    return shown == "always" or _is_on(recipe, name)


def _is_on(recipe: "Recipe", name: str) -> bool:
    # A dataclass keeps each field's default, which is its simplest value, on the class.
    return bool(getattr(recipe, name) != getattr(type(recipe), name))


def differs_where(name: str, matters: RecipeTest) -> ShownTest:
    """Return the test that a recipe differs from the default in a field that matters to it.

    A field that is turned on is taken to matter.
    """

    def differs(recipe: "Recipe", default: "Recipe") -> bool:
        is_other = getattr(recipe, name) != getattr(default, name)
        return is_other and (_is_on(recipe, name) or matters(recipe))

    return differs


def differs_only_where(name: str, matters: RecipeTest) -> ShownTest:
    """Return the same test, for a field whose word is sometimes implied even if it is on."""
    return lambda recipe, default: (
        matters(recipe) and getattr(recipe, name) != getattr(default, name)
    )


def has(name: str, *values: Choice) -> RecipeTest:
    """Return the test that a recipe's field has one of these values."""
    return lambda recipe: getattr(recipe, name) in values


def has_other_gradients(recipe: "Recipe", default: "Recipe") -> bool:
    """Return whether one of the two keeps fp32 gradients and the other 16-bit ones."""
    return recipe.master_weights and (recipe.grad_dtype == "fp32") != (default.grad_dtype == "fp32")


def splits_experts(recipe: "Recipe") -> bool:
    """Return whether tokens travel to experts on other ranks."""
    return recipe.ep > 1


def shards_gradients(recipe: "Recipe") -> bool:
    """Return whether each rank keeps only a shard of the gradients."""
    return recipe.zero >= 2


def may_skip_syncs(recipe: "Recipe") -> bool:
    """Return whether the sharding library could hold whole gradients between micro-batches."""
    return shards_gradients(recipe) and recipe.sharding_backend != "deepspeed"
