"""What one pipeline stage holds. Without a pipeline, the only stage is both the first and the last."""

from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import Layouts

NF4_BYTES = 4.127 / 8  # with the quantised scales (QLoRA, section 3)


class Share(NamedTuple):
    """A rank's parameters. Experts are apart because fewer ranks hold each of them."""

    dense: Column
    experts: Column

    @property
    def whole(self) -> Column:
        return self.dense + self.experts

    def sharded(self, layouts: Layouts) -> Column:
        return self.dense / layouts.shards + self.experts / layouts.expert_shards


class Stage:
    def __init__(self, layouts: Layouts, index: Column) -> None:
        model, job = layouts.problem.model, layouts.problem.job
        index = np.minimum(index, layouts.pp - 1)
        self.first, self.last = index == 0, index == layouts.pp - 1
        before = _layers_before(layouts, index)
        self.layers = _layers_before(layouts, index + 1) - before
        self.in_flight = _micro_batches_in_flight(layouts, index)

        # The dense layers lead, so they lie in each stage's first chunk.
        self.dense_layers = self.layers
        if model.experts:
            self.dense_layers = np.clip(model.dense_layers - before / layouts.vpp, 0, self.layers / layouts.vpp)
        self.expert_layers = self.layers - self.dense_layers

        self.table = layouts.vocab * model.hidden
        self.tied = self.first & self.last & model.tied_embeddings  # one table serves both ends
        tables = self.table * (1.0 * self.first + self.last - self.tied)
        body = self.dense_layers * model.dense_layer_parameters + self.expert_layers * model.expert_layer_parameters
        positions = self.first * ((model.learned_positions or 0) * model.hidden)
        routed = model.routed_parameters / (layouts.ep * layouts.expert_tp)
        self.parameters = Share(body / layouts.tp + tables + positions, self.expert_layers * routed)
        self.layer = (body / layouts.tp + self.parameters.experts) / np.maximum(1, self.layers)  # the mean one

        self.trained, self.weight_bytes = self.parameters, layouts.compute_bytes
        if job.adapter != "none":
            linears = model.attention_linears + model.mlp_linears(model.ffn_hidden * (not model.experts))
            adapters = job.lora_rank * sum(linear.inputs + linear.outputs for linear in linears)
            self.trained = Share(self.layers * adapters / layouts.tp, 0.0)
        if job.adapter == "qlora":  # the mean, since the tables stay 16-bit
            self.weight_bytes = NF4_BYTES + (layouts.compute_bytes - NF4_BYTES) * tables / self.parameters.whole


def telling_stages(layouts: Layouts) -> list[Stage]:
    """The first two, any that dense layers may lighten and the one after, and the last. No other holds more."""
    model = layouts.problem.model
    leading = max(2, model.dense_layers + 1 if model.experts else 0)
    return [Stage(layouts, index) for index in [*range(leading), layouts.pp - 1][: int(np.max(layouts.pp))]]


def _layers_before(layouts: Layouts, index: Column) -> Column:
    """How many layers the earlier stages have. Every layer is on some stage, however unevenly.

    even, layers  equal stages if the layers allow it, and else as blocks
    blocks        the embedding and the head count as a layer each, and the first stages take what is left over
    weights       a stage takes layers until it is over its share of the weights, the head's included
    """
    model, split, pp = layouts.problem.model, layouts.problem.framework.stage_split, layouts.pp
    if split == "weights":
        head = model.embedding_parameters * model.layers / (model.active_weights - model.embedding_parameters)
        before = np.maximum(index, np.floor(index * (model.layers + head) / pp) + 1)
    else:
        each = np.floor((model.layers + 2) / pp)
        before = index * each + np.minimum(index, model.layers + 2 - each * pp) - 1
        if split != "blocks":
            before = np.where(layouts.equal_chunks, index * model.layers / pp, before)
    return np.where(index == pp, model.layers, np.minimum(before, model.layers) * (index > 0))


def _micro_batches_in_flight(layouts: Layouts, index: Column) -> Column:
    """The most that are between forward and backward, counted in passes through all of the stage's layers."""
    recipes, pp, vpp = layouts.recipes, layouts.pp, layouts.vpp
    # Zero-bubble schedules put off the weights' gradients, which fills every stage as far as the first.
    later_stages = pp - 1 - index * ~recipes.have("pp_schedule", "zero_bubble")
    warm_up = np.where(vpp > 1, 2 * later_stages + (vpp - 1) * pp, later_stages)
    limit = np.where(recipes.have("pp_schedule", "gpipe") & (pp > 1), np.inf, (warm_up + 1) / vpp)
    return np.minimum(layouts.micro_batches, limit)
