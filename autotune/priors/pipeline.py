"""How a framework deals the layers out to a pipeline's stages, and how many micro-batches a stage has in flight."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import PIPELINE_FIELDS, Layouts
from autotune.rules.stages import chunk_layers
from autotune.schema.model import Model

GATHERED_CHUNKS = 3  # the most of a stage's chunks whose weights torch's schedules keep gathered


class Contents(NamedTuple):
    layers: Column
    dense_layers: Column
    in_flight: Column  # the most between forward and backward, counted in passes through all of the stage's layers
    in_flight_at_head: Column  # the same, as the stage's last chunk ends a forward


def contents_of(layouts: Layouts, index: Column) -> Contents:
    model, vpp = layouts.problem.model, layouts.vpp
    if layouts.built_in:
        return _as_the_trainer_deals(layouts, index)
    before = _layers_before(layouts, index)
    dense_layers = layers = _layers_before(layouts, index + 1) - before
    if model.experts:  # the dense layers lead, so they lie in each stage's first chunk
        dense_layers = np.clip(model.dense_layers - before / vpp, 0, layers / vpp)
    # Zero-bubble schedules put off the weights' gradients, which fills every stage as far as the first.
    later_stages = layouts.pp - 1 - index * ~layouts.zero_bubble
    warm_up = np.where(vpp > 1, 2 * later_stages + (vpp - 1) * layouts.pp, later_stages)
    in_flight = _in_flight(layouts, (warm_up + 1) / vpp)
    return Contents(layers, dense_layers, in_flight, in_flight)


def _in_flight(layouts: Layouts, in_steady_state: Column) -> Column:
    keeps_all = layouts.recipes.have("pp_schedule", "gpipe") & (layouts.pp > 1)
    return np.minimum(layouts.micro_batches, np.where(keeps_all, np.inf, in_steady_state))


def _as_the_trainer_deals(layouts: Layouts, index: Column) -> Contents:
    recipes, problem = layouts.recipes, layouts.problem
    rows, mixes = layouts.pipelines
    indices = np.broadcast_to(index, len(recipes))
    kinds = [
        _one_stage(
            problem.model,
            problem.job.seq_len,
            int(indices[row]),
            **recipes.row(row, PIPELINE_FIELDS),
        )
        for row in rows
    ]
    layers, dense_layers, *in_flight = np.array(kinds, float)[mixes if len(rows) > 1 else 0].T
    return Contents(layers, dense_layers, *(_in_flight(layouts, each) for each in in_flight))


@lru_cache(maxsize=2**14)
def _one_stage(
    model: Model, seq_len: int, index: int, *, pp: int, vpp: int, pp_schedule: str
) -> Contents:
    chunks = chunk_layers(model, seq_len, pp * vpp)[index::pp]
    sizes = np.array([len(chunk) for chunk in chunks])
    dense_layers = sum(
        number < model.layers - model.expert_layers for chunk in chunks for number in chunk
    )
    later_stages = (
        pp - 1 if pp_schedule == "zero_bubble" else (pp - 1 - index) * (2 if vpp > 1 else 1)
    )
    warm_up = later_stages + (vpp - 1) * pp
    if vpp == 1 or not sizes.any():
        return Contents(sizes.sum(), dense_layers, (warm_up + 1) / vpp, (warm_up + 1) / vpp)
    # Forward goes up the chunks and backward down them, pp micro-batches at a time, so uneven chunks do not cancel.
    forward, backward = (
        np.cumsum(np.tile(np.repeat(order, pp), 4)) for order in (sizes, sizes[::-1])
    )
    held = forward[warm_up:] - np.append(0, backward)[: len(forward) - warm_up]
    in_last_chunk = np.arange(warm_up, len(forward)) // pp % vpp == vpp - 1
    return Contents(
        sizes.sum(), dense_layers, held.max() / sizes.sum(), held[in_last_chunk].max() / sizes.sum()
    )


def _layers_before(layouts: Layouts, index: Column) -> Column:
    """How many layers the earlier stages have. Every layer is on some stage, however unevenly.

    even, layers  equal stages if the layers allow it, and else as blocks
    blocks        the embedding and the head count as a layer each, and the first stages take what is left over
    weights       a stage takes layers until it is over its share of the weights, the head's included
    """
    model, split, pp = layouts.problem.model, layouts.problem.framework.stage_split, layouts.pp
    if split == "weights":
        head = (
            model.embedding_parameters
            * model.layers
            / (model.active_weights - model.embedding_parameters)
        )
        before = np.maximum(index, np.floor(index * (model.layers + head) / pp) + 1)
    else:
        each = np.floor((model.layers + 2) / pp)
        before = index * each + np.minimum(index, model.layers + 2 - each * pp) - 1
        if split != "blocks":
            before = np.where(layouts.equal_chunks, index * model.layers / pp, before)
    return np.where(index == pp, model.layers, np.minimum(before, model.layers) * (index > 0))
