"""`framework.pipeline_runtime`: the micro-batches that a stage holds, sends and gathers for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from autotune.priors.columns import Column, when
from autotune.schema.recipe import Schedule

if TYPE_CHECKING:
    from autotune.priors.layouts import Layouts

# The most of a stage's chunks whose weights torch's schedules keep gathered.
GATHERED_CHUNKS = 3


class InFlight(NamedTuple):
    """The micro-batches between forward and backward, counted in passes through all of a stage."""

    most: float
    at_head: float
    """The same, at the time when the stage's last chunk ends a forward pass."""


class PipelineRuntime:
    """The textbook schedules, as Megatron runs them."""

    def in_flight(self, schedule: Schedule, pp: int, stage: int, sizes: Sequence[int]) -> InFlight:
        """Return what a stage holds in the steady state, given the layers in each of its chunks."""
        vpp = len(sizes)
        # Zero-bubble puts off the weights' gradients, which fills every stage as far as the first.
        later_stages = pp - 1 if schedule == "zero_bubble" else pp - 1 - stage
        warm_up = later_stages if vpp == 1 else 2 * later_stages + (vpp - 1) * pp
        return InFlight((warm_up + 1) / vpp, (warm_up + 1) / vpp)

    def demands(
        self, schedule: Schedule, stage: int, in_flight: float, micro_batches: int
    ) -> tuple[float, ...]:
        """Return the figures that a stage's memory grows with, beside its layers."""
        return (min(in_flight, micro_batches),)

    def gathers_per_step(self, layouts: "Layouts") -> Column:
        """Return how often a step gathers weights that are not freed after each pass."""
        return 1.0

    def senders_of_one_activation(self, layouts: "Layouts") -> Column:
        """Return how many tp ranks share the sending of an activation to the next stage."""
        return layouts.tp


class TorchPipeline(PipelineRuntime):
    """The schedules of torch.distributed.pipelining. memory/torch_pipeline.py has their phases."""

    def in_flight(self, schedule: Schedule, pp: int, stage: int, sizes: Sequence[int]) -> InFlight:
        vpp = len(sizes)
        if schedule == "zero_bubble":
            later_stages = pp - 1
        else:
            later_stages = (pp - 1 - stage) * (2 if vpp > 1 else 1)
        warm_up = later_stages + (vpp - 1) * pp
        if vpp == 1 or not any(sizes):
            return InFlight((warm_up + 1) / vpp, (warm_up + 1) / vpp)

        # Forward goes up the chunks and backward down them, pp micro-batches at a time, so chunks
        # of different sizes do not cancel. Four rounds reach the steady state.
        layers_done_forward = np.cumsum(np.tile(np.repeat(sizes, pp), 4))
        layers_done_backward = np.cumsum([0, *np.tile(np.repeat(sizes[::-1], pp), 4)])
        steps = np.arange(warm_up, len(layers_done_forward))
        held = (layers_done_forward[steps] - layers_done_backward[steps - warm_up]) / sum(sizes)
        in_last_chunk = steps // pp % vpp == vpp - 1
        return InFlight(held.max(), held[in_last_chunk].max())

    def demands(
        self, schedule: Schedule, stage: int, in_flight: float, micro_batches: int
    ) -> tuple[float, ...]:
        # Gradients lie beside all the activations only if a forward pass follows a backward pass.
        refills = micro_batches > in_flight
        # Under zero-bubble, the later a stage is, the more gradients it puts off.
        put_off = min(stage + 1, micro_batches) if schedule == "zero_bubble" else 0
        return min(in_flight, micro_batches), refills, put_off

    def gathers_per_step(self, layouts: "Layouts") -> Column:
        # Only a few chunks stay gathered, so each round of pp micro-batches gathers the others
        # again, for forward and for backward.
        freed_share = np.maximum(0, 1 - GATHERED_CHUNKS / layouts.vpp)
        passes = 2 * layouts.micro_batches / layouts.pp
        return 1 + when(layouts.sharding.stores_shards, freed_share * (passes - 1))

    def senders_of_one_activation(self, layouts: "Layouts") -> Column:
        # Without sequence parallelism, every tp rank sends all of it.
        return layouts.sequence_shards


PIPELINE_RUNTIMES = {"generic": PipelineRuntime(), "torch": TorchPipeline()}
