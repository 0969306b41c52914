"""This module adapts torch's pipeline schedules to short steps and to ranks without peers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, Literal
from unittest import mock

import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, schedules

# What a schedule calls on a stage. Each takes the micro-batch's number first.
STAGE_PASSES: dict[str, Literal["forward", "backward"]] = {
    "forward_one_chunk": "forward",
    "backward_one_chunk": "backward",
    "backward_weight_one_chunk": "backward",
}


def one_f_one_b(
    stage: PipelineStage, micro_batches: int, loss: Callable[..., Tensor]
) -> Schedule1F1B:
    """Return torch's 1F1B schedule for any number of micro-batches.

    It runs fewer micro-batches than stages correctly, but its constructor refuses them.
    """
    schedule = Schedule1F1B(stage, max(micro_batches, stage.num_stages), loss, scale_grads=False)
    schedule._n_microbatches = micro_batches
    return schedule


def trust_stated_shapes(schedule: Any) -> None:
    """Make a schedule use its stages' stated shapes without asking the other ranks.

    Torch 2.13's stages vote on that through `recv`, and without peers they would allocate by an
    unwritten size.
    """

    def without_a_vote(stages: list[Any], *_: Any, **__: Any) -> None:
        for stage in stages:
            stage._inference_mode = schedules.InferenceMode.STATIC  # type: ignore[attr-defined]

    schedule._warmup_p2p = without_a_vote


def sends_held() -> AbstractContextManager[Any]:
    """Return a context in which a fake send keeps its tensor alive as a real one does.

    That lasts for as long as the schedule keeps the send's handle, which may be the whole step.
    """
    start = schedules._batch_p2p

    def holding(ops: list[dist.P2POp], *args: Any, **kwargs: Any) -> list[Any]:
        return [SimpleNamespace(wait=work.wait, ops=ops) for work in start(ops, *args, **kwargs)]

    return mock.patch.object(schedules, "_batch_p2p", holding)
