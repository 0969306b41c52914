"""What one pipeline stage holds. Without a pipeline, the only stage is both the first and the last."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import Layouts
from autotune.priors.pipeline import contents_of
from autotune.schema.adapters import adapter_parameters
from autotune.schema.model import Model, weights_of
from autotune.schema.quantised import matrices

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
        self.index = index
        self.layers, self.dense_layers, self.in_flight, self.in_flight_at_head = contents_of(
            layouts, index
        )
        self.expert_layers = self.layers - self.dense_layers

        self.table = layouts.vocab * model.hidden
        self.tied = self.first & self.last & model.tied_embeddings  # one table serves both ends
        tables = self.table * (1.0 * self.first + self.last - self.tied)
        body = (
            self.dense_layers * model.dense_layer_parameters
            + self.expert_layers * model.expert_layer_parameters
        )
        positions = self.first * ((model.learned_positions or 0) * model.hidden)
        routed = model.routed_parameters / (layouts.ep * layouts.expert_tp)
        self.parameters = Share(body / layouts.tp + tables + positions, self.expert_layers * routed)
        self.expert_matrix = (self.expert_layers > 0) * routed / (model.mlp_inputs + 1)
        self.layer = (body / layouts.tp + self.parameters.experts) / np.maximum(
            1, self.layers
        )  # the mean one

        self.share_in_layers = 1 - (tables + positions) / np.maximum(1, self.parameters.whole)
        # The largest one. A layer's experts are stacked in one.
        dense = (weights_of([each]) for name, each in matrices(model).items() if name != "experts")
        self.matrix = np.maximum(max(dense) / layouts.tp, self.expert_matrix)

        self.trained, self.weight_bytes = self.parameters, layouts.compute_bytes
        self.layer_bytes = self.layer * (
            NF4_BYTES if job.adapter == "qlora" else layouts.compute_bytes
        )
        if job.adapter != "none":
            self.trained = Share(self.layers * adapter_parameters(model, job) / layouts.tp, 0.0)
        if job.adapter == "qlora":  # the mean, since the tables stay 16-bit
            self.weight_bytes = (
                NF4_BYTES + (layouts.compute_bytes - NF4_BYTES) * tables / self.parameters.whole
            )


@lru_cache(maxsize=256)
def mean_matrix(model: Model) -> tuple[float, float]:
    """Over the elements of a layer's matrices: the shorter side, and its ratio to the longer."""
    stacked = {"experts": model.experts * (model.mlp_inputs + 1)}
    sides = np.sort([each[:2] for each in matrices(model).values()]).astype(float)
    elements = sides.prod(1) * [stacked.get(name, 1) for name in matrices(model)]
    shorter, longer = sides.T
    return float(np.average(shorter, weights=elements)), float(
        np.average(shorter / longer, weights=elements)
    )


def telling_stages(layouts: Layouts) -> list[Stage]:
    """The first two, any that dense layers may lighten and the one after, and the last. No other holds more."""
    model = layouts.problem.model
    leading = max(2, model.dense_layers + 1 if model.experts else 0)
    if layouts.built_in and np.any(
        layouts.zero_bubble
    ):  # there, the later a stage is the more it puts off
        leading = int(np.max(layouts.pp))
    return [
        Stage(layouts, index)
        for index in [*range(leading), layouts.pp - 1][: int(np.max(layouts.pp))]
    ]
