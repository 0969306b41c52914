"""What tensor and context parallelism must divide in the blocks of a hybrid.

These rules read the blocks and not the flat keys, so they also hold for a model from a config.json.
"""

from collections.abc import Iterator

from autotune.schema.model import Model
from autotune.workload.blocks.block import Block
from autotune.workload.blocks.convolution import ShortConvolution
from autotune.workload.blocks.deltanet import GatedDeltaNet
from autotune.workload.blocks.mamba import Mamba


def sizes_split_by_tp(model: Model) -> dict[str, int]:
    """Return the sizes that tp must divide in the model's linear-time blocks, by their keys."""
    sizes = {}
    for block in _blocks(model):
        # A scan's heads are a multiple of these, so tp then divides them too.
        if isinstance(block, Mamba):
            sizes["mamba_groups"] = block.groups
        elif isinstance(block, GatedDeltaNet):
            sizes["delta_key_heads"] = block.key_heads
        elif isinstance(block, ShortConvolution):
            sizes["hidden"] = block.hidden
    return sizes


def broken_cp_rule(model: Model, tp: int, cp: int) -> str | None:
    """Return why the model's linear-time blocks cannot be split so, or None if they can.

    A scan needs whole sequences, so cp shares out its heads as tp does.
    """
    ranks = tp * cp
    for block in _blocks(model):
        if isinstance(block, ShortConvolution) and cp > 1:
            return "a short convolution must have the whole sequence"
        if isinstance(block, GatedDeltaNet) and block.key_heads % ranks:
            return f"tp x cp must divide model.delta_key_heads={block.key_heads}"
        if isinstance(block, Mamba):
            # Where ranks outnumber the groups, several hold a copy of one.
            nests = block.groups % ranks == 0 or ranks % block.groups == 0
            if block.heads % ranks or not nests:
                return (
                    f"tp x cp must divide model.mamba_heads={block.heads}, and nest with "
                    f"model.mamba_groups={block.groups}"
                )
    return None


def _blocks(model: Model) -> Iterator[Block]:
    return (block for layer in model.stack.layer_counts for block in layer.blocks)
