"""Data parallelism and mixed precision, both through FSDP2's machinery.

zero=0 and 1 replicate the weights (optimizer.py shards the state for 1). zero=2 shards them but keeps the gathered
copy from forward to backward. zero=3 frees it and gathers it again.
"""

import warnings

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from autotune.schema.recipe import Recipe

from ..device import DTYPES
from ..internals import replicate
from ..model import Decoder


def apply_dp(decoder: Decoder, recipe: Recipe, dp_mesh: DeviceMesh) -> None:
    if dp_mesh.size() == recipe.tp == 1 and recipe.zero < 2 and recipe.precision == "fp32":
        return  # nothing to reduce, gather or cast
    # The warning is about in-place operators on a unit's output, and the decoder has none.
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")
    # Weights, reduced gradients and optimizer state stay fp32; only the copy that computes is cast.
    policy = MixedPrecisionPolicy(param_dtype=DTYPES[recipe.precision], reduce_dtype=torch.float32)

    def make_unit(module: nn.Module, *, reshard: bool) -> None:
        if recipe.zero < 2:
            replicate(module, mesh=dp_mesh, mp_policy=policy)
        else:
            fully_shard(module, mesh=dp_mesh, mp_policy=policy, reshard_after_forward=reshard and recipe.zero == 3)

    for layer in decoder.layers:
        make_unit(layer, reshard=True)
    if not decoder.model.tied_embeddings:  # a tied table is used at both ends, so the root keeps it
        make_unit(decoder.embedding, reshard=True)
        make_unit(decoder.head, reshard=False)  # backward needs it first
    make_unit(decoder, reshard=False)


def prepare_micro_batch(decoder: Decoder, recipe: Recipe, *, last: bool) -> None:
    """Put off until a step's last micro-batch whatever the ZeRO stage has the memory to put off."""
    if isinstance(decoder, FSDPModule):
        decoder.set_requires_gradient_sync(last or recipe.zero >= 2)
        decoder.set_reshard_after_backward(last or recipe.zero == 3)
