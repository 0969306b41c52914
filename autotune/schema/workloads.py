"""Turn a model and a job into a workload: the stack as the job uses it, and the passes over it."""

from dataclasses import replace
from functools import lru_cache

from autotune.schema.framework import ModelCode
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.workload.passes import ADAPTER_TRAINING, FULL_TRAINING, Workload
from autotune.workload.stack import Stack
from autotune.workload.towers import Tower


def workload_of(model: Model, job: Job, model_code: ModelCode) -> Workload:
    """Return the workload of this job, when that code runs the model's layers."""
    training = FULL_TRAINING if job.adapter == "none" else ADAPTER_TRAINING
    return Workload(_with_towers_fed(model.stack_in(model_code), job), (training,))


def _with_towers_fed(stack: Stack, job: Job) -> Stack:
    towers = dict.fromkeys(layer.tower for layer in stack.tower_layers if layer.tower)
    return _with_towers(stack, tuple((tower, _fed(tower, job)) for tower in towers))


@lru_cache(maxsize=256)
def _with_towers(stack: Stack, replacements: tuple[tuple[Tower, Tower], ...]) -> Stack:
    """Return the stack with other towers. It is cached, since caches know a stack by identity."""
    if not replacements:
        return stack
    fed: dict[Tower | None, Tower] = dict(replacements)
    layers = tuple(replace(layer, tower=fed[layer.tower]) for layer in stack.tower_layers)
    return replace(stack, tower_layers=layers)


def _fed(tower: Tower, job: Job) -> Tower:
    """Return the tower with what the job gives it."""
    if tower.reads == "images":
        patches = round(job.image_tokens * tower.patches_per_token)
        return replace(tower, tokens=patches, frozen=job.freeze_vision)
    if tower.reads == "source":
        return replace(tower, tokens=tower.fixed_len or job.source_len or job.seq_len)
    return tower
