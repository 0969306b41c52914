"""Read an export with torchtitan 0.4, on a CPU build of a torch that is older than its own."""

import importlib
from functools import cache, partial
from unittest import mock

import torch

from autotune.trainers.script_trace.newer_torch import provide_imports
from support.target_warnings import collected_warnings

# It imports kernels from these that only a torchao after 0.18 has.
TORCHAO_KERNELS = (
    "torchao.prototype.mx_formats.kernels",
    "torchao.prototype.moe_training.nvfp4_training.nvfp4_linear",
)


@cache
def import_torchtitan():
    """Import the trainer and the models, with stand-ins for what is missing."""
    provide_imports()
    for name in TORCHAO_KERNELS:
        importlib.import_module(name).__getattr__ = partial(getattr, mock.Mock())
    importlib.import_module("torchtitan.trainer")
    for family in ("llama3", "qwen3", "qwen3_5", "deepseek_v3", "gpt_oss"):
        importlib.import_module(f"torchtitan.models.{family}")


def read_config(ranks, words):
    """Return what its loader finds in these arguments, after its checks."""
    import_torchtitan()
    from torchtitan.config import ConfigLoader
    from torchtitan.config.transform import quantization
    from torchtitan.distributed import cuda_graph
    from torchtitan.distributed.parallelism_context import DistributedTopology, ParallelismContext

    with (
        mock.patch.object(quantization, "has_cuda_capability", return_value=True),
        mock.patch.object(cuda_graph, "cuda_graphs_supported", return_value=True),
        collected_warnings() as warned,
    ):
        config = ConfigLoader().load(words)
        topology = DistributedTopology(world_size=ranks)
        dims = ParallelismContext.from_config(config.parallelism, topology, dump_folder=".")
    sections = ("training", "parallelism", "debug", "metrics")
    [adamw] = config.optim.optimizer.optimizers
    return {
        **{name: as_plain(getattr(config, name)) for name in sections},
        **_model(config.model),
        "dims": {
            name: getattr(dims, name)
            for name in ("dp_replicate", "dp_shard", "tp", "cp", "pp", "ep")
        },
        "adamw": as_plain(adamw),
        "max_norm": config.optim.max_norm,
        "recompute": type(config.activation_remat).__qualname__,
        "loss": type(config.loss).__qualname__,
        "warnings": warned,
    }


def as_plain(section):
    return {name: getattr(section, name) for name in section.__dataclass_fields__}


def _model(model):
    from torchtitan.models.common import Linear, RMSNorm, VarlenInnerAttention
    from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher

    def kinds(part):
        return {name: found._owner.__name__ for name, found, *_ in model.traverse(part.Config)}

    linears, dispatchers = kinds(Linear), set(kinds(LocalTokenDispatcher).values())
    needs_a_gpu = any(word in str([*linears.values(), *dispatchers]) for word in ("FP", "EPToken"))
    parameters = None
    if not needs_a_gpu:
        gdn = "torchtitan.models.common.attention.gdn"  # it asks for its kernels as it is built
        with torch.device("meta"), mock.patch(f"{gdn}.require_attn_gym"):
            parameters = sum(weight.numel() for weight in model.build().parameters())
    return {
        "linears": linears,
        "dispatchers": dispatchers,
        "is_varlen": bool(kinds(VarlenInnerAttention)),
        "parameters": parameters,
        "compiled": bool(model.local_compile_regions),
        "norm_eps": list({norm.eps for _, norm, *_ in model.traverse(RMSNorm.Config)}),
        "rope_theta": model.first_full_attention.rope.theta,
    }
