"""Which of a stack's matrices carry a LoRA adapter, and how large the adapters are."""

from collections.abc import Iterable
from functools import lru_cache

from autotune.schema.job import Job
from autotune.workload.blocks.block import Block
from autotune.workload.blocks.experts import EXPERTS_PATH, Experts
from autotune.workload.matrices import Matrix, fused
from autotune.workload.stack import Layer, Stack

LORA_SCALE = 2.0  # alpha over the rank
HEAD_PATH = "head"
# PEFT refuses this one, since Mamba's fused kernel reads its weight and would miss an adapter.
MAMBA_OUT_PATH = "mamba.out_proj"
DEFAULT_TARGETS = "all"
"""Beside other targets, this one stands for those that are adapted by default."""
# Hugging Face's names for the matrices, and ours.
TARGET_ALIASES = {
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "out",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "lm_head": HEAD_PATH,
}
# transformers keeps a layer's MLP or its experts under one of these names.
MLP_MODULES = frozenset({"mlp", "feed_forward", "ffn", "block_sparse_moe", "shared_mlp", "moe"})


def target_name(path: str) -> str:
    """Return the name by which `job.lora_targets` calls the matrix at this path."""
    parts = path.split(".")
    if EXPERTS_PATH in parts:
        return EXPERTS_PATH
    return TARGET_ALIASES.get(parts[-1], parts[-1])


def adaptable(stack: Stack) -> dict[str, Matrix]:
    """Return the matrices that can be adapted, by path. A frozen or idle tower has none."""
    in_layers = {
        path: matrix for block in _blocks(stack) for path, matrix in block.matrices.items()
    }
    return in_layers | {HEAD_PATH: Matrix(stack.head.hidden, stack.head.vocab, "outputs")}


def adapted_by_default(stack: Stack) -> list[str]:
    """Return the paths of all the layers' matrices, or in an MoE model of those outside MLPs."""
    paths = [path for path in adaptable(stack) if path not in (HEAD_PATH, MAMBA_OUT_PATH)]
    if EXPERTS_PATH not in map(target_name, paths):
        return paths
    in_mlps = {path for block in _blocks(stack) if _is_mlp(block) for path in block.matrices}
    return [path for path in paths if path not in in_mlps]


def adapted(stack: Stack, job: Job) -> dict[str, Matrix]:
    """Return the matrices that this job adapts, by path."""
    return {} if job.adapter == "none" else _targeted(stack, job.lora_targets)


def targets_beyond_default(stack: Stack, job: Job) -> list[str]:
    """Return the job's targets that are adapted only when named: the head, and an MoE's MLPs."""
    by_default = adapted_by_default(stack)
    names = (target_name(path) for path in adapted(stack, job) if path not in by_default)
    return list(dict.fromkeys(names))


def adapter_parameters(stack: Stack, job: Job, layer: Layer | None = None) -> int:
    """Return the parameters of one layer's adapters: this one's, or else the first's."""
    layer = layer or stack.layers[0]
    if not layer.is_trained:
        return 0
    paths = [path for path in adapted(stack, job) if target_name(path) != EXPERTS_PATH]
    dense = _parameters(job, (layer.matrices[path] for path in paths if path in layer.matrices))
    return dense + expert_adapter_parameters(stack, job, layer)


def expert_adapter_parameters(stack: Stack, job: Job, layer: Layer) -> int:
    """Return those of them that belong to experts.

    As with PEFT's `target_parameters`, each expert has its own, and its gate and up share one.
    """
    count = 0
    for block in layer.blocks:
        for path in block.matrices.keys() & adapted(stack, job).keys():
            if isinstance(block, Experts) and path == EXPERTS_PATH:
                count += block.count * _parameters(job, fused(block.expert.matrices))
            elif target_name(path) == EXPERTS_PATH:
                count += _parameters(job, [block.matrices[path]])
    return count


def head_adapter_parameters(stack: Stack, job: Job) -> int:
    """Return the parameters of the head's adapter, or 0 if it has none."""
    head = adapted(stack, job).get(HEAD_PATH)
    return _parameters(job, [head]) if head else 0


@lru_cache(maxsize=256)
def _targeted(stack: Stack, targets: tuple[str, ...]) -> dict[str, Matrix]:
    takes_default = not targets or DEFAULT_TARGETS in targets
    by_default = adapted_by_default(stack) if takes_default else []
    return {
        path: matrix
        for path, matrix in adaptable(stack).items()
        if path in by_default or target_name(path) in targets
    }


def _parameters(job: Job, matrices: Iterable[Matrix]) -> int:
    count = 0
    for matrix in matrices:
        count += matrix.copies * job.lora_rank * (matrix.inputs + matrix.outputs)
        if job.adapter == "dora":  # it adds a magnitude for each output
            count += matrix.copies * matrix.outputs
    return count


def _blocks(stack: Stack) -> list[Block]:
    return [block for layer in stack.layer_counts if layer.is_trained for block in layer.blocks]


def _is_mlp(block: Block) -> bool:
    """Return whether it is an MLP or has experts. A profiled block is known by its paths."""
    parts = {part for path in block.matrices for part in path.split(".")}
    return block.is_mlp or EXPERTS_PATH in parts or not parts.isdisjoint(MLP_MODULES)
