"""Tell a real shortage of memory from fragmentation and from other processes.

A log shows one instant, which may be long before the peak. So memory that could be had back is the
cause only if both the failed request and the predicted peak would then fit.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from autotune.frameworks.transformers.keys import AXOLOTL
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.explained import Explained
from autotune.inputs.commands.trainer.stack import TrainerStack
from autotune.inputs.logs.allocator_message import DeviceMemory
from autotune.inputs.logs.crash import Crash
from autotune.planning.crash_estimator import CrashEstimator
from autotune.planning.estimate import Estimate
from autotune.planning.failed_allocation import Tensor
from autotune.priors.uncertainty import SAFE
from autotune.schema.environment import EXPANDABLE_SEGMENTS
from autotune.schema.tuned import Edit
from autotune.schema.units import GIB

Cause = Literal["shortage", "fragmentation", "other_process", "memory_cap", "host", "unknown"]

LIKELY = 0.5
# Any run leaves some of the device unused or to others. Less than this share explains nothing.
NOTABLE_SHARE = 0.03
MOST_CONTEXT_BYTES = 1.2 * GIB
# Before expandable segments, this kept the allocator from splitting its large blocks.
NO_LARGE_SPLITS = "max_split_size_mb:128"
TRAINER_EVAL_BATCH = 8


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """A diagnosis is why a run crashed, and what besides an edit of its recipe would help."""

    crash: Crash
    cause: Cause
    tensor: Tensor | None
    """The tensor that has the size of the failed request."""
    predicted_tensors_bytes: float
    """The live tensors at the peak, by the prediction alone."""
    correction: float
    """The factor by which the crash raises every predicted peak."""
    fit_probability: float
    """The chance that the run fits unchanged, with the GPU to itself and no fragmentation."""
    is_proven_short: bool = False
    """Whether the log's figures alone show a shortage."""
    must_free_gpu: bool = False
    others_are_own_ranks: bool = False
    """Whether the other processes look like the contexts of this job's other ranks."""
    allocator_setting: str | None = None
    """The variable and its value that end the fragmentation, unless they are set already."""
    evaluation_edits: tuple[Edit, ...] = ()

    @property
    def has_cure(self) -> bool:
        """Whether the run is likely to fit as it is, once it has memory back."""
        if self.cause == "fragmentation":
            return self.allocator_setting is not None
        return self.cause in ("other_process", "memory_cap")

    @property
    def needs_edit(self) -> bool:
        """Whether the recipe must change for the run to fit safely."""
        if self.cause == "host" or self.crash.is_outside_training:
            return False
        return not self.has_cure or self.fit_probability < SAFE

    def to_json(self) -> dict[str, Any]:
        """Return the `crash` entry of the document of `explain`."""
        crash = self.crash
        return {
            "cause": self.cause,
            "kind": crash.kind,
            "phase": crash.phase,
            "line": crash.line or None,
            "requested_gib": _in_gib(crash.requested_bytes),
            "failed_tensor": self.tensor.name if self.tensor else None,
            "gpu": crash.memory.gpu if crash.memory else None,
            "measured_gib": _measured_gib(crash.memory) if crash.memory else None,
            "least_tensors_gib": _in_gib(crash.least_need_bytes),
            "predicted_tensors_gib": self.predicted_tensors_bytes / GIB,
            "correction": self.correction,
            "fit_probability_with_memory_back": self.fit_probability,
            "must_free_gpu": self.must_free_gpu,
            "allocator_setting": self.allocator_setting,
            "evaluation_edits": [edit.to_json() for edit in self.evaluation_edits],
        }


def diagnose(
    crash: Crash,
    explained: Explained,
    estimate: Estimate,
    tensor: Tensor | None,
    estimator: CrashEstimator,
) -> Diagnosis:
    """Return the cause of the crash of the run that has this estimate."""
    problem, memory = estimate.problem, crash.memory
    framework = replace(problem.framework, expandable_segments=True)
    at_best = Estimate.of_recipe(replace(problem, framework=framework), estimate.recipe, estimator)
    diagnosis = Diagnosis(
        crash=crash,
        cause="shortage",
        tensor=tensor,
        predicted_tensors_bytes=estimator.predicted_tensors_bytes,
        correction=estimator.factor,
        fit_probability=at_best.prediction.fit_probability,
        evaluation_edits=_evaluation_edits(crash, explained),
    )
    if crash.is_on_the_host:
        return replace(diagnosis, cause="host")
    if memory is None:
        if crash.is_refused_by_a_cap and diagnosis.fit_probability >= LIKELY:
            return replace(diagnosis, cause="memory_cap")
        is_expected = crash.is_outside_training or estimate.prediction.fit_probability < SAFE
        return diagnosis if is_expected else replace(diagnosis, cause="unknown")

    need_bytes = crash.least_need_bytes or 0
    diagnosis = replace(
        diagnosis,
        is_proven_short=need_bytes > memory.capacity_bytes - memory.outside_torch_bytes,
        must_free_gpu=_is_notable(memory.other_processes_bytes, memory),
        others_are_own_ranks=_are_own_ranks(memory, problem.cluster.devices),
        allocator_setting=_allocator_setting(crash, memory, explained),
    )
    # The prediction is of the training steps, and says nothing of any other phase.
    is_predicted_short = diagnosis.fit_probability < LIKELY and not crash.is_outside_training
    if diagnosis.is_proven_short or is_predicted_short:
        return diagnosis
    return replace(diagnosis, cause=_cause_of_a_run_that_fits(crash, memory))


def _cause_of_a_run_that_fits(crash: Crash, memory: DeviceMemory) -> Cause:
    requested_bytes = crash.requested_bytes or 0
    if requested_bytes <= memory.free_bytes:
        if memory.allowed_bytes is not None:
            return "memory_cap"
        if _is_notable(memory.free_bytes, memory):
            return "unknown"
    others_bytes = memory.other_processes_bytes
    is_short_beside_others = requested_bytes > memory.free_bytes + memory.unused_bytes
    others_matter_most = is_short_beside_others or others_bytes >= memory.unused_bytes
    if others_matter_most and _is_notable(others_bytes, memory):
        return "other_process"
    return "fragmentation" if _is_notable(memory.unused_bytes, memory) else "shortage"


def _is_notable(size_bytes: float, memory: DeviceMemory) -> bool:
    return size_bytes >= NOTABLE_SHARE * memory.capacity_bytes


def _are_own_ranks(memory: DeviceMemory, devices: int) -> bool:
    """Return whether the others look like ranks that used GPU 0 before they chose their own."""
    listed = memory.listed_bytes
    if not listed or memory.gpu != 0 or memory.are_others_inferred:
        return False
    are_alike = max(listed) <= min(MOST_CONTEXT_BYTES, 1.2 * min(listed))
    return are_alike and (len(listed) > 2 or len(listed) == devices - 1)


def _allocator_setting(crash: Crash, memory: DeviceMemory, explained: Explained) -> str | None:
    is_set = explained.sets_expandable_segments or crash.shows_expandable_segments
    if is_set or not _is_notable(memory.unused_bytes, memory):
        return None
    value = NO_LARGE_SPLITS if memory.is_before_torch_2_1 else EXPANDABLE_SEGMENTS
    return f"{crash.allocator_variable}={value}"


def _evaluation_edits(crash: Crash, explained: Explained) -> tuple[Edit, ...]:
    """Return the edits that make the Trainer's evaluation take the least memory."""
    stack = explained.stack
    if crash.phase != "evaluation" or not isinstance(stack, TrainerStack):
        return ()
    assert stack.setup.settings is not None, "only for the Trainer"
    key, default = "per_device_eval_batch_size", TRAINER_EVAL_BATCH
    if stack.setup.tool == AXOLOTL.name:
        key, default = "eval_batch_size", stack.setup.settings.micro_batch
    if crash.gathers_predictions or (stack.switch_value(key) or default) == 1:
        key = "eval_accumulation_steps"  # It moves each batch's logits to the host.
    draft = Draft(stack.command, Path())
    if stack.switch_value(key) != 1:
        stack.set_switch(draft, key, stack.switch_value(key), 1)
    return tuple(draft.edits)


def _measured_gib(memory: DeviceMemory) -> dict[str, float | None]:
    return {
        "capacity": _in_gib(memory.capacity_bytes),
        "allocated": _in_gib(memory.allocated_bytes),
        "reserved_unused": _in_gib(memory.unused_bytes),
        "outside_torch": _in_gib(memory.outside_torch_bytes),
        "other_processes": _in_gib(memory.other_processes_bytes),
        "free": _in_gib(memory.free_bytes),
        "private_pools": _in_gib(memory.private_pool_bytes),
        "allowed": _in_gib(memory.allowed_bytes),
    }


def _in_gib(size_bytes: float | None) -> float | None:
    return None if size_bytes is None else size_bytes / GIB
