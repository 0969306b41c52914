"""What the busiest rank gets of GaLore's or Muon's matrices, where each is dealt out whole."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from autotune.frameworks.deepspeed.sizes import written_sizes
from autotune.priors.columns import Column, Grid, when
from autotune.priors.layouts import Layouts
from autotune.priors.stages import Parameters, Stage
from autotune.schema.recipe import MATRIX_OPTIMIZERS
from autotune.workload.blocks.experts import EXPERTS_PATH, Experts
from autotune.workload.matrices import fused, weights_of
from autotune.workload.matrix_owners import MatrixShape, deal
from autotune.workload.stack import Layer, Stack


class BusiestRank(NamedTuple):
    """Its part of the matrices that it holds, as a share of them all. The others wait for it."""

    flops: Column
    """It is above 1 if each rank of tp orthogonalises the whole of the matrices that they split."""
    elements: Column
    dense_elements: Column
    """The part of `elements` that is not in routed experts."""
    dense_padding: Column = 0.0
    """What the other owners of dense matrices lack, between them, of the busiest one's elements."""
    expert_padding: Column = 0.0


def busiest_rank(stage: Stage) -> BusiestRank:
    """Return the load of the rank that spends the longest on the stage's matrices."""
    layouts = stage.layouts
    dense_owners, expert_owners = _owners(layouts)
    if layouts.frozen:  # adapters are so many and so small that they split evenly
        return BusiestRank(1 / dense_owners, 1 / dense_owners, 1 / dense_owners)
    figures = partial(
        _busiest_of_one,
        layouts.problem.workload.stack,
        not layouts.problem.framework.casts_weights,
        layouts.native_code,
        layouts.sharding_library != "deepspeed",
    )
    columns = [
        *(layouts.recipes.have("balanced_muon", True), dense_owners, expert_owners),
        *(layouts.tp, layouts.ep, layouts.expert_tp),
        np.where(_has_padded_buffers(layouts), layouts.recipes.number("vpp"), 1),
        *(holding.layers for holding in stage.holdings),
    ]
    return BusiestRank(*_for_each_mix(figures, columns))


def stepped_in_matrices(stage: Stage, evenly: Column) -> Column:
    """Return the most elements of matrices that a rank keeps state for, given an even share.

    Sharded weights keep their state sharded, as do DeepSpeed's flat partitions.
    """
    layouts = stage.layouts
    is_balanced = layouts.recipes.have("balanced_muon", True)
    owner_has_state = (layouts.zero == 1) | ((layouts.zero == 0) & is_balanced)
    owner_has_state &= layouts.recipes.have("optimizer", *MATRIX_OPTIMIZERS)
    if layouts.sharding_library == "deepspeed" or not np.any(owner_has_state):
        return evenly
    owned = stage.trained.whole * stage.share_in_layers * busiest_rank(stage).elements
    return np.where(owner_has_state, owned, evenly)


def _deals_from_flat_buffers(layouts: Layouts) -> Column:
    """Return whether Muon runs in Megatron's layer-wise optimizer."""
    has_flat_buffers = layouts.sharding_library == "flat_buffers"
    return layouts.recipes.have("optimizer", "muon") & (layouts.zero == 1) & has_flat_buffers


def has_compact_buffers(layouts: Layouts) -> Column:
    """Return whether Muon's buffers have no shards, so that whole gradients are all-reduced."""
    return _deals_from_flat_buffers(layouts) & layouts.recipes.have("balanced_muon", False)


def _has_padded_buffers(layouts: Layouts) -> Column:
    """Return whether each owner's matrices are one of the equal shards of a flat buffer.

    Each chunk of the model has its own buffer.
    """
    return _deals_from_flat_buffers(layouts) & layouts.recipes.have("balanced_muon", True)


def padding(stage: Stage) -> Parameters:
    """Return the elements that pad the flat buffer of weights, and likewise that of gradients."""
    is_padded = _has_padded_buffers(stage.layouts)
    if not np.any(is_padded):
        return Parameters(0.0, 0.0)
    busiest = busiest_rank(stage)
    elements = when(is_padded, stage.trained.whole * stage.share_in_layers)
    return Parameters(elements * busiest.dense_padding, elements * busiest.expert_padding)


def _owners(layouts: Layouts) -> tuple[Column, Column]:
    """Return the ranks that share out the dense matrices, and the experts'. 1 steps them all."""
    most = np.where(layouts.recipes.have("balanced_muon", True) | (layouts.zero == 1), np.inf, 1)
    if layouts.sharding_library == "deepspeed":
        # Under ZeRO-1 and 2, a rank steps the matrices in its own partition. ZeRO-3 gathers one
        # bucket of them at a time, and gives each of those to another rank.
        matrices = layouts.problem.workload.stack.matrices.values()
        mean_elements = weights_of(matrices) / sum(matrix.copies for matrix in matrices)
        in_a_bucket = written_sizes(layouts.problem)["reduce_bucket_size"] // mean_elements
        most = np.select([layouts.zero == 0, layouts.zero == 3], [1, max(1, in_a_bucket)], np.inf)
    return np.minimum(most, layouts.shards), np.minimum(most, layouts.expert_shards)


@lru_cache(maxsize=2**16)
def _busiest_of_one(
    stack: Stack,
    fuses_matrices: bool,
    stacks_experts: bool,
    gathers_over_tp: bool,
    balanced: bool,
    dense_owners: int,
    expert_owners: int,
    tp: int,
    ep: int,
    expert_tp: int,
    chunks: int,
    *layers: int,
) -> BusiestRank:
    """Return the busiest rank of one recipe's stage, which has so many layers of each kind.

    Each of the stage's `chunks` is dealt out by itself, and gives the same rank the most.
    """
    held_flops = held_elements = flops = elements = in_experts = 0.0
    dense_padding = expert_padding = 0.0
    for chunk, repeats in _split_evenly(layers, chunks).items():
        dense, experts = _matrices(
            stack, chunk, ep, fuses_matrices, stacks_experts and not balanced
        )
        in_experts += repeats * _load(experts)[1] / expert_tp / expert_owners
        groups = [(dense, dense_owners, tp), (experts, expert_owners, expert_tp)]
        if tp == ep == 1:  # the same ranks hold both, and deal them out together
            groups = [(dense + experts, dense_owners, 1)]
        for counts, owners, split in groups:
            most_flops, most_elements = _heaviest_load(tuple(counts.items()), owners, balanced)
            flops += repeats * (most_flops if gathers_over_tp else most_flops / split)
            elements += repeats * most_elements / split
            all_flops, all_elements = _load(counts)
            held_flops += repeats * all_flops / split
            held_elements += repeats * all_elements / split
            padded_by = repeats * (owners * most_elements - all_elements) / split
            if counts is experts:
                expert_padding += padded_by
            else:
                dense_padding += padded_by
    if not held_elements:
        return BusiestRank(0.0, 0.0, 0.0)
    in_elements = (elements, max(0, elements - in_experts), dense_padding, expert_padding)
    return BusiestRank(flops / held_flops, *(count / held_elements for count in in_elements))


def _split_evenly(layers: Sequence[int], chunks: int) -> Counter[tuple[int, ...]]:
    """Return how many of the chunks have each mix of layers."""
    return Counter(
        tuple(len(range(chunk, count, chunks)) for count in layers) for chunk in range(chunks)
    )


@lru_cache(maxsize=2**12)
def _matrices(
    stack: Stack, layers: tuple[int, ...], ep: int, fuses_matrices: bool, stacks_experts: bool
) -> tuple[Counter[MatrixShape], Counter[MatrixShape]]:
    """Return the dense matrices and a rank's experts' in so many layers of each kind."""
    dense, experts = Counter[MatrixShape](), Counter[MatrixShape]()
    for layer, count in zip(stack.layer_counts, layers, strict=True):
        if not layer.is_trained:
            continue
        matrices = dict(layer.matrices)
        if routed := matrices.pop(EXPERTS_PATH, None):
            held = max(1, routed.copies // ep)
            stacked = max(1, _expert_count(layer) // ep) if stacks_experts else 1
            shape = MatrixShape.of(routed.inputs, routed.outputs, stacked)
            experts[shape] += count * held // stacked
        for matrix in fused(matrices) if fuses_matrices else matrices.values():
            dense[MatrixShape.of(matrix.inputs, matrix.outputs)] += count * matrix.copies
    return dense, experts


@lru_cache(maxsize=2**14)
def _heaviest_load(
    counts: tuple[tuple[MatrixShape, int], ...], owners: int, balanced: bool
) -> tuple[int, int]:
    """Return the most FLOPs and the most elements that any owner gets of these matrices."""
    loads = [_load(group.counts) for group in deal(dict(counts), owners, balanced=balanced)]
    return max(flops for flops, _ in loads), max(elements for _, elements in loads)


def _expert_count(layer: Layer) -> int:
    return sum(block.count for block in layer.blocks if isinstance(block, Experts))


def _load(counts: Mapping[MatrixShape, int]) -> tuple[int, int]:
    """Return the FLOPs and the elements of so many matrices of each shape."""
    flops = sum(count * shape.newton_schulz_flops for shape, count in counts.items())
    return flops, sum(count * shape.elements for shape, count in counts.items())


def _for_each_mix(figures: Callable[..., Sequence[float]], columns: Sequence[Column]) -> Column:
    """Call a function once for each mix of these whole numbers, and return its results' columns."""
    numbers = [np.rint(column).astype(int) for column in np.broadcast_arrays(*columns)]
    if numbers[0].ndim == 0:
        return np.array(figures(*map(int, numbers)))
    codes = {str(place): column for place, column in enumerate(numbers)}
    values = {name: range(column.max() + 1) for name, column in codes.items()}
    rows, mixes = Grid(len(numbers[0]), values, codes).distinct(list(codes))
    table = [
        figures(*mix) for mix in zip(*(column[rows].tolist() for column in numbers), strict=True)
    ]
    return np.array(table)[mixes].T
