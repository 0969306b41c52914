"""A stage's peak memory: its lasting state, plus the fullest of a few phases of a step."""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.generation import GenerationSizes
from autotune.priors.layouts import Layouts
from autotune.priors.mechanisms.sharding import AccelerateFsdp2, DeepSpeed, Fsdp1, Sharding
from autotune.priors.memory.activations import Activations, StageActivations
from autotune.priors.memory.allocator import capacity_bytes, estimated_reserve
from autotune.priors.memory.autograd import AutogradPhases
from autotune.priors.memory.flat_buffer import FlatBufferPhases
from autotune.priors.memory.forward_only import forward_only_phases
from autotune.priors.memory.gathered import GatheredWeights
from autotune.priors.memory.generation import GenerationPhases
from autotune.priors.memory.libraries.deepspeed import DeepSpeedPhases
from autotune.priors.memory.libraries.fsdp1 import Fsdp1Phases
from autotune.priors.memory.libraries.fsdp2 import Fsdp2Phases
from autotune.priors.memory.loading import loading_phase, loads_whole
from autotune.priors.memory.micro_batch import MicroBatchPhases
from autotune.priors.memory.per_tensor_offload import PerTensorOffloadPhases
from autotune.priors.memory.reference import ReferenceModel
from autotune.priors.memory.state import HOST_STAGING, State
from autotune.priors.memory.torch_pipeline import TorchPipelinePhases
from autotune.priors.memory.workspaces import library_buffers
from autotune.priors.stages import Stage

# The phases of each library that has its own, and the lowest ZeRO stage that the library has.
LIBRARY_PHASES: dict[type[Sharding], tuple[type[MicroBatchPhases], int]] = {
    Fsdp1: (Fsdp1Phases, 2),
    AccelerateFsdp2: (Fsdp2Phases, 2),
    DeepSpeed: (DeepSpeedPhases, 1),
}


class StageMemory:
    """The memory that one rank of a stage needs."""

    def __init__(self, stage: Stage, activations: Activations) -> None:
        self.stage = stage
        state, held = State(stage), StageActivations(stage, activations)
        self._lasting = Tally(
            weights=state.weights, optimizer=state.optimizer, buffers=state.buffers
        )
        self._lasting += _other_models(stage) + library_buffers(held)
        self._phases = list(_phases(held, state))
        self._phase_bytes = [when(occurs, phase.total) for occurs, phase in self._phases]
        lasting_bytes = self._lasting.total
        fullest_phase_bytes = reduce(np.maximum, self._phase_bytes)

        # Weights, gradients and optimizer state, with any other model's.
        self.state_bytes = lasting_bytes + state.gradients
        # The live tensors at the peak.
        self.allocated_bytes = lasting_bytes + fullest_phase_bytes
        # What the allocator would reserve beside them, given memory to spare.
        self.reserve_bytes, pinned_bytes = estimated_reserve(held, state, self.allocated_bytes)
        # The least that the rank can make do with.
        self.needed_bytes = self.allocated_bytes + pinned_bytes
        self.capacity_bytes = capacity_bytes(stage.layouts, stage.cluster)
        # The peak that torch reports as reserved.
        self.reserved_bytes = np.clip(
            self.capacity_bytes, self.needed_bytes, self.allocated_bytes + self.reserve_bytes
        )
        self.host_bytes = state.host + HOST_STAGING * (held.in_flight - held.at_head)
        self.disk_bytes = state.disk

    def at_peak(self) -> Tally:
        """Return the peak of a single recipe by category. They add up to `reserved_bytes`."""
        _, fullest = self._phases[np.argmax([np.max(size) for size in self._phase_bytes])]
        return self._lasting + fullest + {"reserve": self.reserved_bytes - self.allocated_bytes}


def _other_models(stage: Stage) -> Tally:
    """Return what the reference model and a colocated vLLM hold for the whole step."""
    layouts, workload = stage.layouts, stage.layouts.problem.workload
    held = Tally()
    if workload.has_reference_model:
        held["reference"] = ReferenceModel(stage).weights
    if workload.generation and workload.generation.vllm_share:
        held["vllm"] = GenerationSizes(layouts, workload.generation).vllm_bytes
    return held


def _phases(held: StageActivations, state: State) -> Iterator[tuple[Column, Tally]]:
    """Yield each phase of a step, with whether a recipe goes through it."""
    if not held.stage.cost.has_backward:
        yield from ((np.True_, phase) for phase in forward_only_phases(held, state))
        return

    layouts = held.stage.layouts
    gathered = GatheredWeights(held.stage, state)
    optimizer_scratch = state.step_scratch + state.matrix_scratch
    yield np.True_, Tally(gradients=state.gradients, buffers=optimizer_scratch)

    if np.any(loads_whole(layouts)):
        yield loads_whole(layouts), loading_phase(held.stage, state)

    generation = layouts.problem.workload.generation
    if generation and not generation.uses_vllm:
        sizes = GenerationSizes(layouts, generation)
        for phase in GenerationPhases(held.stage, state, sizes).all():
            yield np.True_, phase

    per_tensor = layouts.offloads_per_tensor
    if np.any(per_tensor):
        for phase in PerTensorOffloadPhases(held).all():
            yield per_tensor, phase

    has_torch_runtime = layouts.problem.framework.pipeline_runtime == "torch"
    pipelined = has_torch_runtime & (layouts.pp > 1) & layouts.recipes.have("offload", "none")
    if np.any(pipelined):
        for phase in TorchPipelinePhases(held, state, gathered).all():
            yield pipelined, phase

    in_flat_buffer = layouts.accumulates_in_flat_buffer
    if np.any(in_flat_buffer):
        for phase in FlatBufferPhases(held, state.gradients).all():
            yield in_flat_buffer, phase

    in_turn = ~pipelined & ~per_tensor & ~in_flat_buffer
    casts = Tally(gathered=state.frozen_casts) if layouts.problem.fp32_frozen_weights else Tally()
    for kind, runs in _kinds_of_micro_batch(layouts, in_turn):
        for is_last, occurs in ((True, runs), (False, runs & (layouts.micro_batches > 1))):
            if np.any(occurs):
                for phase in kind(held, state, gathered, is_last=is_last).all():
                    yield occurs, phase + casts


def _kinds_of_micro_batch(
    layouts: Layouts, in_turn: Column
) -> Iterator[tuple[type[MicroBatchPhases], Column]]:
    """Yield each way to run micro-batches one after the other, with the recipes that take it."""
    is_unwrapped = layouts.sharding.leaves_unwrapped
    yield AutogradPhases, in_turn & is_unwrapped
    others = in_turn & ~is_unwrapped
    if type(layouts.sharding) in LIBRARY_PHASES:
        kind, lowest_stage = LIBRARY_PHASES[type(layouts.sharding)]
        yield kind, others & (layouts.zero >= lowest_stage)
        others = others & (layouts.zero < lowest_stage)
    yield MicroBatchPhases, others
