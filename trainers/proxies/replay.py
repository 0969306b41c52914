"""A trace follows all of a pipeline's micro-batches at the cost of two.

Torch's own schedule runs to its end, with all its buffers and sends. But from the third micro-batch
on, a chunk does to memory just what it did for the second. So a stub takes its place, and the
ledger gets a copy of the second's entries.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage

from autotune.schema.recipe import Recipe

from ..internals.pipelining import STAGE_PASSES, trust_stated_shapes
from ..parallel.pipeline import Pipeline
from .ledger import Entry, Ledger
from .segments import Mark, SegmentPhase

# The index of the micro-batch that is copied. The first also gathers weights and makes gradients.
TEMPLATE = 1


class _Stub(nn.Module):
    """A stub returns a differentiable tensor like a chunk's output, with next to no work."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self._shape, self._dtype = output.shape, output.dtype

    def forward(self, x: Tensor, **_: Any) -> Tensor:
        if not x.is_floating_point():  # tokens
            one = torch.ones((), dtype=self._dtype, requires_grad=True)
            return one * x.new_ones(self._shape, dtype=self._dtype)
        return x * 2 if self._shape else (x * 2).sum(dtype=self._dtype)


def replay_later_micro_batches(pipeline: Pipeline, ledger: Ledger, recipe: Recipe) -> None:
    """Make the pipeline's stages log their passes, and replay those after the second."""
    trust_stated_shapes(pipeline.schedule)
    # Under zero_bubble, what a backward does to the gradients depends on the one before it.
    last_real = math.inf if recipe.pp_schedule == "zero_bubble" else TEMPLATE
    for stage in pipeline.stages:
        replay = _Replay(stage, ledger, last_real)
        for name, phase in STAGE_PASSES.items():
            setattr(stage, name, partial(replay.run, phase, getattr(stage, name)))


class _Replay:
    """This runs a stage's micro-batches up to `last_real`, and replays the later ones."""

    def __init__(self, stage: PipelineStage, ledger: Ledger, last_real: float) -> None:
        self._stage = stage
        self._ledger = ledger
        self._last_real = last_real
        self._templates: dict[Callable[..., Any], list[Entry]] = {}
        self._stub: nn.Module | None = None

    def run(
        self,
        phase: SegmentPhase,
        method: Callable[..., Any],
        micro_batch: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call one of the stage's methods as a pass of its own in the ledger."""
        self._ledger.mark(Mark(phase), new_pass=True)
        entries = self._ledger.entries
        start = len(entries)
        is_replayed = micro_batch > self._last_real

        chunk = self._stage.submod
        if is_replayed and self._stub is not None:
            self._stage.submod = self._stub
        result = method(micro_batch, *args, **kwargs)
        self._stage.submod = chunk

        if is_replayed:
            entries[start:] = self._templates[method]
        else:
            self._templates[method] = entries[start:]
            if self._stub is None:
                self._stub = _Stub(result)
        self._ledger.mark(Mark("between"), new_pass=True)
        return result
