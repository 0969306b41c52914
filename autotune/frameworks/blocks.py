"""The parts of a model that a framework can build. Any other part is only estimated."""

from collections.abc import Collection

from autotune.schema.model import Model
from autotune.workload.blocks.attention import Attention
from autotune.workload.blocks.block import Block
from autotune.workload.blocks.convolution import ShortConvolution
from autotune.workload.blocks.deltanet import GatedDeltaNet
from autotune.workload.blocks.experts import Experts
from autotune.workload.blocks.latent_attention import LatentAttention
from autotune.workload.blocks.latent_experts import LatentExperts
from autotune.workload.blocks.mamba import Mamba
from autotune.workload.blocks.mlp import Mlp
from autotune.workload.blocks.multi_token import MtpProjection
from autotune.workload.blocks.norms import Norms
from autotune.workload.blocks.sparse_attention import SparseAttention

TRANSFORMER_BLOCKS: tuple[type[Block], ...] = (Norms, Attention, LatentAttention, Mlp, Experts)
BLOCKS_IN_WORDS: dict[type[Block], str] = {
    Mamba: "Mamba-2 blocks",
    GatedDeltaNet: "gated DeltaNet blocks",
    ShortConvolution: "short convolutions",
    SparseAttention: "sparse attention (model.index_topk)",
    LatentExperts: "latent experts (model.moe_latent)",
    MtpProjection: "multi-token prediction (model.mtp_layers)",
}
ALL_BLOCKS: tuple[type[Block], ...] = (*TRANSFORMER_BLOCKS, *BLOCKS_IN_WORDS)
"""Every kind of block that the flat keys describe."""


def unknown_blocks(model: Model, known: Collection[type[Block]]) -> list[str]:
    """Return the model's kinds of block that are not among the known ones, in words."""
    layers = (*model.stack.layers, *model.stack.mtp_layers)
    kinds = {type(block) for layer in layers for block in layer.blocks}
    unknown = kinds.difference(known)
    return sorted(BLOCKS_IN_WORDS.get(kind, f"{kind.__name__} blocks") for kind in unknown)


def variations(model: Model) -> dict[str, str]:
    """Return the keys that set the model's blocks apart from the usual ones, each with its words.

    A framework must name each key that it builds, so that none is dropped silently.
    """
    has_other_values = model.v_head_dim not in (None, model.head_dim)
    all_variations = {
        "layer_pattern": (model.layer_pattern, "a pattern of blocks (model.layer_pattern)"),
        "attention_gate": (model.attention_gate, "gated attention (model.attention_gate)"),
        "v_head_dim": (has_other_values, f"model.v_head_dim={model.v_head_dim}"),
        "rope_share": (model.rope_share != 1, f"model.rope_share={model.rope_share:g}"),
        "shared_expert_gate": (model.shared_expert_gate, "model.shared_expert_gate"),
        "activation": (model.activation == "relu2", "model.activation=relu2"),
    }
    return {key: words for key, (is_set, words) in all_variations.items() if is_set}


def unbuilt_parts(
    model: Model, blocks: Collection[type[Block]], varied_keys: Collection[str] = ()
) -> list[str]:
    """Return, in words, what is beyond a framework that builds these blocks and variations."""
    if model.architecture:  # its flat keys are only its main sizes
        return [f"model.architecture={model.architecture}"]
    unknown = unknown_blocks(model, blocks)
    varied = variations(model)
    if unknown:  # they say more than the pattern that lists them
        varied.pop("layer_pattern", None)
    return unknown + [words for key, words in varied.items() if key not in varied_keys]
