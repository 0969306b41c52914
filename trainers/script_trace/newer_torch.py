"""Let torchtitan 0.4, which is written for torch 2.15, run without a pipeline on an older torch."""

import importlib.util
from functools import partial
from inspect import signature
from typing import Any

from torch.distributed import pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.pipelining import schedules

from .libraries import stand_in_module

# Only its pipelines use these.
PIPELINE_NAMES = ("analyze_pipeline_activation_liveness", "PipelineStageInfo")
DENSE_AXES, SPARSE_AXES = ["dp_replicate", "dp_shard"], ["dp_replicate", "edp_shard"]


def is_torch_older() -> bool:
    """Return whether torch's FSDP lacks what torchtitan 0.4 asks of it."""
    return "param_dtype_override_fn" not in signature(MixedPrecisionPolicy).parameters


def provide_imports() -> None:
    """Provide the names that torchtitan imports, and that a step on made-up tokens never uses."""
    for module in (pipelining, schedules):
        for name in PIPELINE_NAMES:
            vars(module).setdefault(name, type(name, (), {}))
    if importlib.util.find_spec("renderers") is None:  # It has the chat templates.
        stand_in_module("renderers")
        stand_in_module("renderers.configs")


def use_older_fsdp(fsdp: Any) -> None:
    """Give FSDP a mesh of only its own ranks, and no setting that it lacks."""

    def policy(param_dtype_override_fn: object = None, **settings: Any) -> MixedPrecisionPolicy:
        return MixedPrecisionPolicy(**settings)

    fsdp.MixedPrecisionPolicy = policy
    fsdp.resolve_fsdp_mesh = partial(_own_mesh, DENSE_AXES)
    fsdp.resolve_sparse_fsdp_mesh = partial(_own_mesh, SPARSE_AXES)


def _own_mesh(axes: list[str], context: Any) -> tuple[Any, None]:
    is_needed = axes is DENSE_AXES or context.ep_enabled
    return context.get_activated_mesh(axes) if is_needed else None, None
