"""Count a stage's layers by kind, and by whether they are quantised and recomputed."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column
from autotune.workload.stack import Layer, Stack


class Holding(NamedTuple):
    """A stage's layers of one kind."""

    layer: Layer
    layers: Column
    bf16_layers: Column
    """Those of them that `recipe.bf16_last_layers` leaves unquantised."""
    stored_layers: Column
    """Those of them that `recipe.stage_recompute` leaves to store all their activations."""
    stored_bf16_layers: Column
    """Those that are both."""


def holdings_of(stack: Stack, counts: Sequence[Column]) -> list[Holding]:
    """Return the holdings, given each count of a `Holding` in turn for every kind of layer."""
    kinds = len(stack.layer_counts)
    return [Holding(layer, *counts[kind::kinds]) for kind, layer in enumerate(stack.layer_counts)]


@lru_cache(maxsize=64)
def running_counts(stack: Stack, bf16_last_layers: int) -> np.ndarray:
    """Return a table whose row n counts the first n layers by kind, and then the BF16 ones."""
    layers = len(stack.layers)
    kinds = np.eye(len(stack.layer_counts))[list(stack.kind_numbers)]
    is_bf16 = np.arange(layers) >= layers - bf16_last_layers
    each_layer = np.hstack([kinds, kinds * is_bf16[:, None]])
    return np.vstack([np.zeros(each_layer.shape[1]), each_layer.cumsum(axis=0)])


def layer_counts(
    stack: Stack,
    *,
    held: np.ndarray,
    stored: np.ndarray | None,
    is_first: np.ndarray,
    is_last: np.ndarray,
) -> np.ndarray:
    """Return a row of counts for each stage, with the towers and the layers beside the head added.

    `held` and `stored` have rows like those of `running_counts`. Without `stored`, the recipe's
    own recompute applies to every layer.
    """
    towers, beside_head = _counts_at_the_ends(stack)
    at_head = np.multiply.outer(is_last, beside_head)
    held = held + np.multiply.outer(is_first, towers) + at_head
    # Megatron recomputes multi-token prediction only if it recomputes every layer.
    return np.hstack([held, np.zeros_like(held) if stored is None else stored + at_head])


@lru_cache(maxsize=64)
def _counts_at_the_ends(stack: Stack) -> tuple[np.ndarray, np.ndarray]:
    """Return the counts of the towers' layers, and those of multi-token prediction."""

    def counted(layers: tuple[Layer, ...]) -> np.ndarray:
        by_kind = [layers.count(kind) for kind in stack.layer_counts]
        return np.array(by_kind + [0] * len(by_kind), float)

    return counted(stack.tower_layers), counted(stack.mtp_layers)
