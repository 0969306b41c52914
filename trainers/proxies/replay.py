"""A pipeline's every micro-batch, at the price of two.

Torch's own schedule runs to its end, with all its buffers and sends. But after the second, a chunk does to memory just
what it did for that one. So a hollow module takes its place, and the ledger gets a copy of the second's entries.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage

from autotune.schema.recipe import Recipe

from ..internals import STAGE_PASSES, trust_stated_shapes
from ..parallel.pipeline import Pipeline
from .ledger import Entry, Ledger
from .segments import Mark, Phase

TEMPLATE = 1  # the first also gathers the weights and makes their gradients


class _Hollow(nn.Module):
    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self._shape, self._dtype = output.shape, output.dtype

    def forward(self, x: Tensor, **_: Any) -> Tensor:
        if not x.is_floating_point():  # tokens
            return torch.ones((), dtype=self._dtype, requires_grad=True) * x.new_ones(
                self._shape, dtype=self._dtype
            )
        return x * 2 if self._shape else (x * 2).sum(dtype=self._dtype)


def replay_later_micro_batches(pipeline: Pipeline, ledger: Ledger, recipe: Recipe) -> None:
    """Under zero_bubble what a backward does to the gradients depends on the one before it, so all are run."""
    trust_stated_shapes(pipeline.schedule)
    for stage in pipeline.stages:
        replay = _Replay(
            stage, ledger, math.inf if recipe.pp_schedule == "zero_bubble" else TEMPLATE
        )
        for name, phase in STAGE_PASSES.items():
            setattr(stage, name, partial(replay.run, phase, getattr(stage, name)))


class _Replay:
    def __init__(self, stage: PipelineStage, ledger: Ledger, last_run: float) -> None:
        self._stage, self._ledger, self._last_run = stage, ledger, last_run
        self._templates: dict[Callable[..., Any], list[Entry]] = {}
        self._hollow: nn.Module | None = None

    def run(
        self, phase: Phase, method: Callable[..., Any], micro_batch: int, *args: Any, **kwargs: Any
    ) -> Any:
        stage, entries, chunk = self._stage, self._ledger.entries, self._stage.submod
        self._ledger.mark(Mark(phase), new_pass=True)
        start, is_hollow = len(entries), micro_batch > self._last_run
        stage.submod = self._hollow if is_hollow and self._hollow else chunk
        result = method(micro_batch, *args, **kwargs)
        stage.submod = chunk
        if is_hollow:
            entries[start:] = self._templates[method]
        else:
            self._templates[method] = entries[start:]
            self._hollow = self._hollow or _Hollow(result)
        self._ledger.mark(Mark("between"), new_pass=True)
        return result
