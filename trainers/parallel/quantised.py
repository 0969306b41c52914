"""ZeRO++ gathers weights and exchanges gradients in blocks of low precision."""

from autotune.schema.recipe import Recipe

from ..model import Decoder


def apply_quantised_collectives(decoder: Decoder, recipe: Recipe) -> None:
    """Give each FSDP unit the collectives of `recipe.collective_dtype`."""
    if recipe.collective_dtype is not None:
        raise NotImplementedError
