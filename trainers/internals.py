"""Every private or version-dependent torch API that the trainers use. Tests pin each one's behaviour."""

import torch.distributed as dist
from torch._guards import active_fake_mode
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.tensor.debug import _clear_sharding_prop_cache as clear_dtensor_caches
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
    "replicate",
    "tree_leaves",
]
