"""What one pipeline stage holds. Without a pipeline, the only stage is the first and the last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.holdings import Holding
from autotune.priors.layouts import Layouts
from autotune.priors.techniques import cost_of, technique_of, weight_share
from autotune.schema.adapters import (
    adapter_parameters,
    expert_adapter_parameters,
    head_adapter_parameters,
)
from autotune.schema.cluster import Cluster
from autotune.schema.plugin import Description
from autotune.schema.technique_cost import Cost
from autotune.workload.blocks.experts import EXPERTS_PATH
from autotune.workload.stack import Layer

NF4_BYTES = 4.127 / 8  # with the quantised scales (QLoRA, section 3)


class Parameters(NamedTuple):
    """A rank's parameters before sharding. Experts are apart, since fewer ranks hold each."""

    dense: Column
    experts: Column

    @property
    def whole(self) -> Column:
        """The dense and the expert parameters together."""
        return self.dense + self.experts

    def sharded(self, layouts: Layouts) -> Column:
        """Return the rank's shard of them."""
        return self.dense / layouts.shards + self.experts / layouts.expert_shards


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One stage of each recipe's pipeline. Sizes are elements on one rank unless they say bytes."""

    layouts: Layouts
    cluster: Cluster
    """The devices that it runs on."""
    index: Column
    parts: Column
    """The equal parts in which its replicas lie on unlike pools, or 1 if they lie on one."""
    holdings: Sequence[Holding]
    in_flight: Column
    """The most micro-batches between their forward and their backward pass."""
    in_flight_at_head: Column
    """The same, at the time when its last chunk ends a forward pass."""

    def total(self, figure: Callable[[Layer], Column]) -> Column:
        """Return the sum of a figure over the stage's layers."""
        return sum(holding.layers * figure(holding.layer) for holding in self.holdings)

    def largest(self, figure: Callable[[Layer], Column]) -> Column:
        """Return the largest value of a figure among the stage's layers, or 0 if it has none."""
        figures = (when(holding.layers > 0, figure(holding.layer)) for holding in self.holdings)
        return reduce(np.maximum, figures)

    @cached_property
    def technique(self) -> Description | None:
        """The technique of a plug-in that the recipes name, if any."""
        return technique_of(self.layouts)

    @property
    def cost(self) -> Cost:
        """What that technique changes."""
        return cost_of(self.technique)

    @cached_property
    def first(self) -> Column:
        """Whether it has the embedding."""
        return self.index == 0

    @cached_property
    def last(self) -> Column:
        """Whether it has the head."""
        return self.index == self.layouts.pp - 1

    @cached_property
    def tied(self) -> Column:
        """Whether one matrix on this stage serves as both the embedding and the head."""
        return self.first & self.last & self.layouts.problem.workload.stack.head.tied

    @cached_property
    def layers(self) -> Column:
        """How many layers it holds, apart from those of towers."""
        return sum(holding.layers for holding in self.holdings if not holding.layer.tower)

    @cached_property
    def stored_layers(self) -> Column:
        """How many of them `recipe.stage_recompute` leaves to store all their activations."""
        return sum(holding.stored_layers for holding in self.holdings)

    @cached_property
    def embedding(self) -> Column:
        """The size of the embedding's matrix, on whichever stage it lies."""
        embedding = self.layouts.problem.workload.stack.embedding
        return self.layouts.share_of_vocab(embedding.vocab) * embedding.hidden

    @cached_property
    def head(self) -> Column:
        """The size of the head's matrix, on whichever stage it lies."""
        return self.layouts.vocab * self.layouts.problem.workload.stack.head.hidden

    @cached_property
    def larger_end(self) -> Column:
        """The size of the larger of those two matrices."""
        return np.maximum(self.embedding, self.head)

    @cached_property
    def _embeddings(self) -> Column:
        return when(self.first, self.embedding) + when(self.last & ~self.tied, self.head)

    @cached_property
    def outside_layers(self) -> Column:
        """The parameters of its embedding and its head."""
        others = self.layouts.problem.workload.stack.embedding.other_parameters
        return self._embeddings + when(self.first, others)

    @cached_property
    def parameters(self) -> Parameters:
        """All of its parameters."""
        return Parameters(
            dense=self.total(self._dense_parameters) + self.outside_layers,
            experts=self.total(self._expert_parameters),
        )

    @cached_property
    def trained(self) -> Parameters:
        """The parameters that the optimizer steps."""
        if self.layouts.frozen:
            return self._adapters()
        return Parameters(
            dense=self._in_trained_layers(self._dense_parameters) + self.outside_layers,
            experts=self._in_trained_layers(self._expert_parameters),
        )

    def _adapters(self) -> Parameters:
        layouts, workload = self.layouts, self.layouts.problem.workload
        stack, job = workload.stack, layouts.problem.job
        in_layers = self._in_trained_layers(partial(adapter_parameters, stack, job))
        of_experts = self._in_trained_layers(partial(expert_adapter_parameters, stack, job))
        in_head = head_adapter_parameters(stack, job)
        if workload.has_new_head:
            in_head = stack.head.active_weights
        return Parameters(
            dense=(in_layers - of_experts + when(self.last, in_head)) / layouts.tp,
            experts=of_experts / (layouts.ep * layouts.expert_tp),
        )

    def _in_trained_layers(self, figure: Callable[[Layer], Column]) -> Column:
        return self.total(lambda layer: figure(layer) if layer.is_trained else 0)

    @cached_property
    def share_in_layers(self) -> Column:
        """The share of its parameters that lie in layers."""
        return 1 - self.outside_layers / np.maximum(1, self.parameters.whole)

    @cached_property
    def largest_layer(self) -> Column:
        """The parameters of its largest layer."""
        return self.largest(
            lambda layer: self._dense_parameters(layer) + self._expert_parameters(layer)
        )

    @cached_property
    def largest_matrix(self) -> Column:
        """The size of its largest matrix. A layer's experts stack each matrix in one tensor."""
        return self.largest(self._largest_matrix_of)

    @cached_property
    def bytes_per_weight(self) -> Column:
        """The mean size of a weight as it computes. Under QLoRA, the embeddings stay 16-bit."""
        compute_bytes = self.layouts.compute_bytes
        if self.layouts.problem.job.adapter != "qlora":
            return compute_bytes
        unquantised_share = self._embeddings / np.maximum(1, self.parameters.whole)
        return NF4_BYTES + (compute_bytes - NF4_BYTES) * unquantised_share

    @cached_property
    def largest_layer_bytes(self) -> Column:
        """The size of its largest layer's weights as they compute."""
        is_quantised = self.layouts.problem.job.adapter == "qlora"
        return self.largest_layer * (NF4_BYTES if is_quantised else self.layouts.compute_bytes)

    def _dense_parameters(self, layer: Layer) -> Column:
        count: Column = layer.parameters - layer.expert_parameters
        if self.technique:
            for path, matrix in layer.matrices.items():
                count += (weight_share(self.technique, path) - 1) * matrix.elements * matrix.copies
        return count / self.layouts.tp

    def _expert_parameters(self, layer: Layer) -> Column:
        if not layer.expert_parameters:
            return 0.0
        return layer.expert_parameters / (self.layouts.ep * self.layouts.expert_tp)

    def _largest_matrix_of(self, layer: Layer) -> Column:
        dense = (
            matrix.elements * weight_share(self.technique, path)
            for path, matrix in layer.matrices.items()
            if path != EXPERTS_PATH
        )
        largest_dense = max(dense, default=0) / self.layouts.tp
        matrices_per_expert = self.layouts.problem.model.mlp_inputs + 1
        return np.maximum(largest_dense, self._expert_parameters(layer) / matrices_per_expert)
