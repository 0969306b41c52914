"""This callback makes the Hugging Face Trainer and TRL print what `trainer=command` reads.

Use it as `Trainer(..., callbacks=[LogSteps()])`.
"""

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from .meter import Meter


class LogSteps(TrainerCallback):
    """This callback prints each optimizer step's time and the peak memory so far."""

    def __init__(self) -> None:
        self._meter = Meter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Print the step's line, with a loss of NaN if the training has diverged.

        The Trainer gives a callback no loss, and filters NaN out of its logs. But a NaN spreads to
        the weights, so it is looked for there.
        """
        model = kwargs.get("model")
        has_diverged = model is not None and _has_non_finite_weights(model)
        self._meter.log_step(math.nan if has_diverged else None)


def _has_non_finite_weights(model: torch.nn.Module) -> bool:
    """Look at this rank's smallest trained weight, which costs next to nothing."""
    shards = [_local_shard(weight) for weight in model.parameters() if weight.requires_grad]
    smallest = min((shard for shard in shards if shard.numel()), key=torch.numel, default=None)
    return smallest is not None and not smallest.detach().isfinite().all()


def _local_shard(weight: torch.Tensor) -> torch.Tensor:
    shard: torch.Tensor = getattr(weight, "ds_tensor", weight)  # ZeRO-3 keeps it there
    return shard.to_local() if isinstance(shard, DTensor) else shard
