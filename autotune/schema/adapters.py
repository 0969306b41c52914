"""Which of a layer's matrices carry an adapter."""

from autotune.schema.job import Job
from autotune.schema.model import Linear, Model
from autotune.schema.quantised import matrices

LORA_SCALE = 2.0  # alpha over the rank
# Hugging Face's names for them.
TARGET_ALIASES = {
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "out",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
}


def adaptable(model: Model) -> dict[str, Linear]:
    """By their path in the trainer's layer. A model with experts is adapted in attention alone."""
    return {
        path: each
        for path, each in matrices(model).items()
        if path.startswith("attention.") or not model.experts
    }


def target_name(path: str) -> str:
    return path.rpartition(".")[2]


def adapted(model: Model, job: Job) -> dict[str, Linear]:
    if job.adapter == "none":
        return {}
    targets = job.lora_targets
    return {
        path: each
        for path, each in adaptable(model).items()
        if not targets or target_name(path) in targets
    }


def adapter_parameters(model: Model, job: Job) -> int:
    """Of one layer. DoRA adds a magnitude for each output."""
    linears = adapted(model, job).values()
    return sum(
        job.lora_rank * (each.inputs + each.outputs) + (job.adapter == "dora") * each.outputs
        for each in linears
    )
