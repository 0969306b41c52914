"""Turn a model and a job into a workload: the stack as the job uses it, and the passes over it."""

from dataclasses import replace
from functools import lru_cache
from typing import assert_never

from autotune.schema.framework import ModelCode
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.profile import Profile
from autotune.schema.tasks import default_task
from autotune.workload.passes import (
    ADAPTER_TRAINING,
    FULL_TRAINING,
    REFERENCE,
    Generation,
    Pass,
    Workload,
)
from autotune.workload.stack import Stack
from autotune.workload.towers import Tower

DEFAULT_LABELS = 2  # as in transformers


def workload_of(model: Model, job: Job, model_code: ModelCode) -> Workload:
    """Return the workload of this job, when that code runs the model's layers."""
    training = FULL_TRAINING if job.adapter == "none" else ADAPTER_TRAINING
    stack = _with_towers_fed(model.stack_in(model_code), job)
    match job.task:
        case "lm" | "mlm":
            return Workload(stack, (training,))
        case "dpo":
            passes = (training,) if job.precompute_reference else (training, REFERENCE)
            return Workload(_with_one_head(stack), passes, "log_probs")
        case "grpo":
            return _grpo(_with_one_head(stack), job, training)
        case "reward":
            return _scoring(model, stack, job, training, labels=1)
        case "classify":
            return _scoring(model, stack, job, training, job.labels or _own_labels(model, stack))
        case "denoise":
            return Workload(stack, (training,), "direct")
        case _:
            assert_never(job.task)


def _grpo(stack: Stack, job: Job, training: Pass) -> Workload:
    generation = Generation(
        prompt_len=job.prompt_len,
        new_tokens=job.seq_len - job.prompt_len,
        vllm_share=job.vllm_share,
        vllm_tp=job.vllm_tp,
    )
    return Workload(
        stack,
        (REFERENCE, training) if job.kl_beta else (training,),
        "log_probs",
        head_share=generation.new_tokens / job.seq_len,
        generation=generation,
    )


def _scoring(model: Model, stack: Stack, job: Job, training: Pass, labels: int) -> Workload:
    """Return the workload of a model whose head gives each sequence so many scores."""
    # A decoder scores every token and keeps the last. Any other model scores a single token.
    head_share = 1 if model.kind == "decoder" else 1 / job.seq_len
    stack = _with_one_head(stack, labels)
    if model.profiled:
        stack = _as_its_classifier(stack, model.profiled)
    return Workload(stack, (training,), "direct", head_share, has_new_head=True)


@lru_cache(maxsize=256)
def _as_its_classifier(stack: Stack, profile: Profile) -> Stack:
    """Return the stack with what its classifier has around the head, such as a pooler."""
    if profile.classifier is None:
        return stack
    head = replace(stack.head, hidden=profile.classifier["width"])
    in_head = head.vocab * (head.hidden + profile.classifier["has_bias"])
    stack = replace(stack, head=head)
    missing = profile.classifier["other_parameters"] + in_head - stack.parameters
    others = stack.embedding.other_parameters + missing
    return replace(stack, embedding=replace(stack.embedding, other_parameters=others))


def _own_labels(model: Model, stack: Stack) -> int:
    architecture = model.profiled.architecture if model.profiled else None
    is_classifier = default_task(model.kind, architecture) == "classify"
    return (stack.head.vocab if is_classifier else 0) or DEFAULT_LABELS


@lru_cache(maxsize=256)
def _with_one_head(stack: Stack, labels: int | None = None) -> Stack:
    """Return the stack without multi-token prediction, and with a score head if it has labels."""
    head = stack.head if labels is None else replace(stack.head, vocab=labels, tied=False)
    return replace(stack, head=head, mtp_layers=())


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
