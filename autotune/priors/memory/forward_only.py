"""The phases in which memory can peak in a step that has no backward pass."""

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.memory.activations import (
    StageActivations,
    forward_bytes_per_token,
    saved_bytes,
)
from autotune.priors.memory.micro_batch import FORWARD_BYTES_PER_LOGIT
from autotune.priors.memory.state import State
from autotune.workload.shard import FP32_BYTES
from autotune.workload.stack import Layer


def forward_only_phases(held: StageActivations, state: State) -> list[Tally]:
    """Return what is held as weights are drawn, in a layer, in the loss, and in the optimizer."""
    stage, activations = held.stage, held.activations
    layouts, shard = stage.layouts, stage.layouts.shard

    def scores_bytes(layer: Layer) -> Column:
        tensors = (tensor for _, tensor in layer.saved(shard) if tensor.role == "scores")
        return sum(saved_bytes(tensor, shard) for tensor in tensors)

    window = leaving = Tally(gathered=0.0)
    if stage.cost.resident_layers is not None:
        layers = np.minimum(stage.cost.resident_layers, stage.layers)
        window = Tally(gathered=layers * stage.largest_layer_bytes)
        # By the loss, no layer computes and none arrives.
        leaving_layers = np.clip(stage.cost.resident_layers - 2, 0, stage.layers)
        leaving = Tally(gathered=leaving_layers * stage.largest_layer_bytes)
    in_layer = layouts.tokens * (forward_bytes_per_token(stage) + stage.largest(scores_bytes))
    logits = np.minimum(activations.loss, FORWARD_BYTES_PER_LOGIT * activations.logit_count)
    residual = activations.between_stages
    return [
        Tally(buffers=FP32_BYTES * state.largest_tensor),
        window + {"activations": in_layer},
        leaving + {"activations": residual, "logits": logits},
        # The optimizer is taken to work on one tensor at a time, beside a temporary of its size.
        window + {"activations": residual, "buffers": layouts.compute_bytes * state.largest_tensor},
    ]
