"""The values of `job.task`. `workloads.py` turns each into passes over the model."""

from dataclasses import dataclass
from typing import Literal

from autotune.schema.profile import ModelKind

TaskName = Literal["lm", "dpo", "reward", "grpo", "mlm", "classify", "denoise"]


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a task needs of a model, and what its batches count."""

    title: str
    """Its name in a sentence."""
    kinds: tuple[ModelKind, ...]
    """The kinds of model that can do it."""
    example: str = "sequence"
    """What `job.global_batch` and `recipe.micro_batch` count."""
    sequences: int = 1
    """The sequences in one such example."""
    settings: tuple[str, ...] = ()
    """The keys of `job` that only this task reads."""


TASKS: dict[TaskName, Task] = {
    "lm": Task(title="language modelling", kinds=("decoder", "encoder_decoder")),
    "dpo": Task(
        title="DPO",
        kinds=("decoder",),
        example="pair",
        sequences=2,
        settings=("precompute_reference",),
    ),
    "reward": Task(
        title="reward modelling", kinds=("decoder", "encoder"), example="pair", sequences=2
    ),
    "grpo": Task(
        title="GRPO",
        kinds=("decoder",),
        example="completion",
        settings=("prompt_len", "kl_beta", "vllm_share", "vllm_tp"),
    ),
    "mlm": Task(title="masked language modelling", kinds=("encoder",)),
    "classify": Task(
        title="classification",
        kinds=("decoder", "encoder", "encoder_decoder", "vision"),
        settings=("labels",),
    ),
    "denoise": Task(title="denoising", kinds=("diffusion",)),
}


def tasks_of(kind: ModelKind) -> list[TaskName]:
    """Return the tasks that this kind of model can do."""
    return [name for name, task in TASKS.items() if kind in task.kinds]


def default_task(kind: ModelKind, architecture: str | None) -> TaskName:
    """Return the task that a model of this kind and class is built for."""
    if architecture and architecture.endswith("ForSequenceClassification"):
        return "classify"
    by_kind: dict[ModelKind, TaskName] = {
        "encoder": "mlm",
        "vision": "classify",
        "diffusion": "denoise",
    }
    return by_kind.get(kind, "lm")
