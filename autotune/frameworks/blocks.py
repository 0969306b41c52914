"""The kinds of block that a framework can build. Any other kind is only estimated."""

from collections.abc import Collection

from autotune.schema.model import Model
from autotune.workload.blocks.attention import Attention
from autotune.workload.blocks.block import Block
from autotune.workload.blocks.experts import Experts
from autotune.workload.blocks.latent_attention import LatentAttention
from autotune.workload.blocks.mlp import Mlp
from autotune.workload.blocks.norms import Norms

TRANSFORMER_BLOCKS = (Norms, Attention, LatentAttention, Mlp, Experts)


def unknown_blocks(model: Model, known: Collection[type[Block]]) -> list[str]:
    """Return the model's kinds of block that are not among the known ones, in words."""
    kinds = {type(block) for layer in model.stack.layers for block in layer.blocks}
    return sorted(f"{kind.__name__} blocks" for kind in kinds if kind not in known)
