"""Pipeline parallelism, on torch's stages and schedules."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import (
    PipelineStage,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
)

from autotune.rules.stages import chunk_layers
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

from ..device import DTYPES, trained_dtype
from ..internals import one_f_one_b
from ..model import Decoder
from ..weights import local

ONE_CHUNK_SCHEDULES: dict[str, Callable[..., Any]] = {
    "gpipe": partial(ScheduleGPipe, scale_grads=False),
    "1f1b": one_f_one_b,
}
LOOPED_SCHEDULES = {
    "interleaved": ScheduleInterleaved1F1B,
    "zero_bubble": ScheduleInterleavedZeroBubble,
}


def build_chunks(
    problem: Problem, recipe: Recipe, stage: int, only: Collection[int] | None = None
) -> list[Decoder]:
    """This stage's parts of the model, on the meta device. Without a pipeline there is one, and it is all."""
    count = recipe.pp * recipe.vpp
    layers = chunk_layers(problem.model, problem.job.seq_len, count)
    stored = trained_dtype(recipe) if problem.job.adapter == "none" else DTYPES[recipe.precision]
    with torch.device("meta"):
        return [
            Decoder(
                problem.model, layers[index], first=index == 0, last=index == count - 1, only=only
            ).to(stored)
            for index in range(stage, count, recipe.pp)
        ]


class Pipeline:
    def __init__(
        self,
        chunks: list[Decoder],
        problem: Problem,
        recipe: Recipe,
        pp_mesh: DeviceMesh,
        device: torch.device,
    ) -> None:
        logging.getLogger("torch.distributed.pipelining").setLevel(
            logging.CRITICAL
        )  # an OOM would log the schedule
        self._chunks, self._device, self._loss_scale = chunks, device, 1.0
        self._ends_group = _group_of_both_ends(recipe.pp) if problem.model.tied_embeddings else None

        # With the shapes stated, torch need not run a micro-batch to learn them.
        length = problem.job.seq_len // recipe.cp
        shape = (
            recipe.micro_batch,
            length // (recipe.tp if recipe.sequence_parallel else 1),
            problem.model.hidden,
        )
        with torch.device("meta"):
            tokens = torch.empty(recipe.micro_batch, length, dtype=torch.int64)
            hidden = torch.empty(shape, dtype=DTYPES[recipe.precision], requires_grad=True)
            loss = torch.empty((), requires_grad=True)
        self.stages = stages = [
            PipelineStage(
                chunk,
                pp_mesh.get_local_rank() + index * recipe.pp,
                recipe.pp * recipe.vpp,
                device,
                input_args=hidden if chunk.embedding is None else tokens,
                output_args=hidden if chunk.head is None else loss,
                group=pp_mesh.get_group(),
            )
            for index, chunk in enumerate(chunks)
        ]

        count, name = problem.accumulation_steps(recipe), recipe.pp_schedule

        def share_of(loss: Tensor, _: Tensor) -> Tensor:
            """The last chunk works out its own loss, so that the schedule never holds its logits."""
            return loss * self._loss_scale / count

        self.schedule = (
            LOOPED_SCHEDULES[name](list(stages), count, share_of, scale_grads=False)
            if name in LOOPED_SCHEDULES
            else ONE_CHUNK_SCHEDULES[name](stages[0], count, share_of)
        )

    def tied_table(self) -> nn.Parameter | None:
        """The first stage and the last each have a copy. They start equal, and get the same gradient."""
        end = self._chunks[0].embedding or self._chunks[-1].head
        return (
            end.get_parameter("weight") if end and self._chunks[0].model.tied_embeddings else None
        )

    def forward_backward(
        self, tokens_BS: Tensor, targets_BS: Tensor, loss_scale: float = 1.0
    ) -> Tensor:
        """Returns the mean loss, scaled, on the last stage, and 0 on the others."""
        self._loss_scale = loss_scale
        inputs = () if self._chunks[0].embedding is None else (tokens_BS,)
        losses: list[Tensor] = []
        self.schedule.step(
            *inputs, targets_BS=targets_BS, target=targets_BS, losses=losses, return_outputs=False
        )
        if (table := self.tied_table()) is not None:
            assert table.grad is not None
            dist.all_reduce(local(table.grad), group=self._ends_group)
        return sum(map(local, losses), torch.zeros((), device=self._device))


def _group_of_both_ends(pp: int) -> dist.ProcessGroup | None:
    per_stage = dist.get_world_size() // pp
    pairs = [[rank, rank + (pp - 1) * per_stage] for rank in range(per_stage)]
    group: dist.ProcessGroup | None = dist.new_subgroups_by_enumeration(pairs)[0]
    return group
