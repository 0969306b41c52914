"""Every private or version-dependent torch API that the trainers use. Tests pin each one's behaviour."""

import torch
import torch.distributed as dist
from torch._guards import active_fake_mode
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.tensor import DTensor, _collective_utils, _redistribute
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

# Torch 2.13 deprecates the old name, and 2.11 lacks the new one.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

__all__ = [
    "TorchDispatchMode",
    "active_fake_mode",
    "all_gather_single",
    "clear_dtensor_caches",
    "is_traceable_wrapper_subclass",
    "release_cached_gpu_memory",
    "replicate",
    "tree_leaves",
]


def release_cached_gpu_memory() -> None:
    torch._C._cuda_clearCublasWorkspaces()  # each would pin the whole segment that it was cut from
    torch.cuda.empty_cache()


def clear_dtensor_caches() -> None:
    """Each of these keeps a mesh, and so its process groups, alive; the first two hand stale groups to the next run."""
    propagator = DTensor._op_dispatcher.sharding_propagator
    propagator.propagate_op_sharding.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()
    propagator._propagate_tensor_meta_cached.cache_clear()
    _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
