"""Pipeline parallelism runs on torch's stages and schedules."""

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

from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

from ..device import DTYPES, trained_dtype
from ..internals.pipelining import one_f_one_b
from ..model import Decoder
from ..weights import local_shard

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
    """Return this stage's chunks of the model, on the meta device.

    Without a pipeline, the one chunk is the whole model. With `only`, just those layers are built.
    """
    count = recipe.pp * recipe.vpp
    layers = problem.chunks(recipe, "flops")
    dtype = trained_dtype(recipe) if problem.job.adapter == "none" else DTYPES[recipe.precision]
    chunks = []
    with torch.device("meta"):
        for index in range(stage, count, recipe.pp):
            is_first, is_last = index == 0, index == count - 1
            chunk = Decoder(problem.model, layers[index], first=is_first, last=is_last, only=only)
            chunks.append(chunk.to(dtype))
    return chunks


class Pipeline:
    """A pipeline runs this rank's chunks through all the micro-batches of a step."""

    def __init__(
        self,
        chunks: list[Decoder],
        problem: Problem,
        recipe: Recipe,
        pp_mesh: DeviceMesh,
        device: torch.device,
    ) -> None:
        # Otherwise an OOM would log the whole schedule.
        logging.getLogger("torch.distributed.pipelining").setLevel(logging.CRITICAL)
        self._chunks = chunks
        self._device = device
        self._loss_scale = 1.0
        self._ends_group = _group_of_both_ends(recipe.pp) if problem.model.tied_embeddings else None
        self.stages = _stages(chunks, problem, recipe, pp_mesh, device)

        micro_batches = problem.accumulation_steps(recipe)

        def share_of(loss: Tensor, _: Tensor) -> Tensor:
            # The last chunk computes its own loss, so that the schedule never holds its logits.
            return loss * self._loss_scale / micro_batches

        self.schedule = _schedule(recipe.pp_schedule, self.stages, micro_batches, share_of)

    def tied_embedding(self) -> nn.Parameter | None:
        """Return this stage's copy of a tied embedding, or None if it has none.

        The first stage and the last each have a copy. They start equal, and get the same gradient.
        """
        end = self._chunks[0].embedding or self._chunks[-1].head
        if end is None or not self._chunks[0].model.tied_embeddings:
            return None
        return end.get_parameter("weight")

    def forward_backward(
        self, tokens_BS: Tensor, targets_BS: Tensor, loss_scale: float = 1.0
    ) -> Tensor:
        """Run a step's passes. Return the scaled mean loss on the last stage, and 0 on others."""
        self._loss_scale = loss_scale
        inputs = () if self._chunks[0].embedding is None else (tokens_BS,)
        losses: list[Tensor] = []
        self.schedule.step(
            *inputs, targets_BS=targets_BS, target=targets_BS, losses=losses, return_outputs=False
        )
        tied = self.tied_embedding()
        if tied is not None:
            assert tied.grad is not None
            dist.all_reduce(local_shard(tied.grad), group=self._ends_group)
        return sum(map(local_shard, losses), torch.zeros((), device=self._device))


def _stages(
    chunks: list[Decoder],
    problem: Problem,
    recipe: Recipe,
    pp_mesh: DeviceMesh,
    device: torch.device,
) -> list[PipelineStage]:
    """Return a stage for each chunk, with its shapes stated so that no trial run is needed."""
    length = problem.job.seq_len // recipe.cp
    hidden_length = length // recipe.tp if recipe.sequence_parallel else length
    hidden_shape = (recipe.micro_batch, hidden_length, problem.model.hidden)
    with torch.device("meta"):
        tokens_BS = torch.empty(recipe.micro_batch, length, dtype=torch.int64)
        hidden_BSD = torch.empty(hidden_shape, dtype=DTYPES[recipe.precision], requires_grad=True)
        loss = torch.empty((), requires_grad=True)
    return [
        PipelineStage(
            chunk,
            pp_mesh.get_local_rank() + index * recipe.pp,
            recipe.pp * recipe.vpp,
            device,
            input_args=hidden_BSD if chunk.embedding is None else tokens_BS,
            output_args=hidden_BSD if chunk.head is None else loss,
            group=pp_mesh.get_group(),
        )
        for index, chunk in enumerate(chunks)
    ]


def _schedule(
    name: str, stages: list[PipelineStage], micro_batches: int, loss: Callable[..., Tensor]
) -> Any:
    if name in LOOPED_SCHEDULES:
        return LOOPED_SCHEDULES[name](list(stages), micro_batches, loss, scale_grads=False)
    return ONE_CHUNK_SCHEDULES[name](stages[0], micro_batches, loss)


def _group_of_both_ends(pp: int) -> dist.ProcessGroup | None:
    """Pair each rank of the first stage with its peer in the last, and return this rank's pair."""
    per_stage = dist.get_world_size() // pp
    pairs = [[rank, rank + (pp - 1) * per_stage] for rank in range(per_stage)]
    group: dist.ProcessGroup | None = dist.new_subgroups_by_enumeration(pairs)[0]
    return group
