"""This module empties the caches that torch would carry from one run to the next."""

import torch
from torch.distributed.tensor import DTensor, _collective_utils, _redistribute


def release_cached_gpu_memory() -> None:
    """Give cuBLAS's workspaces and all cached GPU and pinned memory back."""
    torch._C._cuda_clearCublasWorkspaces()  # each would pin the whole segment that it was cut from
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()  # what offload had pinned


def clear_dtensor_caches() -> None:
    """Empty this thread's DTensor caches.

    Each keeps a mesh, and so its process groups, alive. The first two would also hand stale groups
    to the next run.
    """
    propagator = DTensor._op_dispatcher.sharding_propagator
    propagator.propagate_op_sharding.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()
    propagator._propagate_tensor_meta_cached.cache_clear()
    _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()


def clear_dtensor_caches_of_backward(device: torch.device) -> None:
    """Empty the DTensor caches of the thread that runs backward.

    Each thread has its own, and a GPU's backward runs on a thread that outlives the run.
    """
    nothing = torch.empty(0, device=device, requires_grad=True)
    nothing.register_hook(lambda _: clear_dtensor_caches())
    nothing.backward(torch.empty_like(nothing))
