"""Which of a layer's matrices carry a LoRA adapter."""

from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.workload.matrices import Matrix
from autotune.workload.stack import Layer

LORA_SCALE = 2.0  # alpha over the rank
# Hugging Face's names for the matrices, and ours.
TARGET_ALIASES = {
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "out",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
}


def adaptable(model: Model) -> dict[str, Matrix]:
    """Return the matrices that can be adapted, by path. In an MoE model, only attention's can."""
    matrices = model.stack.matrices
    if not model.experts:
        return matrices
    return {path: matrix for path, matrix in matrices.items() if path.startswith("attention.")}


def target_name(path: str) -> str:
    """Return the name by which `job.lora_targets` calls the matrix at this path."""
    return path.rpartition(".")[2]


def adapted(model: Model, job: Job) -> dict[str, Matrix]:
    """Return the matrices that this job adapts, by path."""
    if job.adapter == "none":
        return {}
    return {
        path: matrix
        for path, matrix in adaptable(model).items()
        if not job.lora_targets or target_name(path) in job.lora_targets
    }


def adapter_parameters(model: Model, job: Job, layer: Layer | None = None) -> int:
    """Return the parameters of one layer's adapters: this one's, or else the first's."""
    in_layer = (layer or model.stack.layers[0]).matrices
    matrices = [in_layer[path] for path in adapted(model, job) if path in in_layer]
    count = sum(job.lora_rank * (matrix.inputs + matrix.outputs) for matrix in matrices)
    if job.adapter == "dora":  # it adds a magnitude for each output
        count += sum(matrix.outputs for matrix in matrices)
    return count
