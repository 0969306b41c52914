"""Build the blocks that the flat `model.*` keys describe."""

from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from autotune.schema.layer_pattern import ATTENTION, CONVOLUTION, DELTANET, EXPERTS, MAMBA, MLP
from autotune.workload.blocks.attention import Attention
from autotune.workload.blocks.block import Block
from autotune.workload.blocks.convolution import ShortConvolution
from autotune.workload.blocks.deltanet import GatedDeltaNet
from autotune.workload.blocks.embedding import Embedding, Head
from autotune.workload.blocks.experts import Experts
from autotune.workload.blocks.latent_attention import LatentAttention
from autotune.workload.blocks.latent_experts import LatentExperts
from autotune.workload.blocks.mamba import Mamba
from autotune.workload.blocks.mlp import Mlp
from autotune.workload.blocks.multi_token import MtpProjection
from autotune.workload.blocks.norms import Norms
from autotune.workload.blocks.sparse_attention import SparseAttention
from autotune.workload.stack import Layer, Stack

if TYPE_CHECKING:
    from autotune.schema.model import Model

# A depth of multi-token prediction also norms its two inputs and its result.
MTP_NORMS = 3


@lru_cache(maxsize=1024)
def flat_stack(model: "Model") -> Stack:
    """Return the decoder that the flat keys describe."""
    windows = map(model.window_of, range(len(model.pattern)))
    blocks = [
        block_of(model, letter, next(windows) if letter == ATTENTION else None)
        for letter in model.pattern
    ]
    size = len(blocks) // model.layers
    norms = _norms(model, size)
    layers = [Layer((norms, *blocks[at : at + size])) for at in range(0, len(blocks), size)]
    vocab, hidden = model.vocab, model.hidden
    positions = (model.learned_positions or 0) * hidden
    return Stack(
        embedding=Embedding(vocab=vocab, hidden=hidden, other_parameters=positions),
        layers=tuple(layers),
        head=Head(vocab=vocab, hidden=hidden, norm=model.norm, tied=model.tied_embeddings),
        mtp_layers=mtp_layers_of(model),
    )


def mtp_pattern(model: "Model") -> str:
    """Return the letters of a depth of multi-token prediction: attention, and experts or an MLP."""
    return ATTENTION + next((letter for letter in (EXPERTS, MLP) if model.has(letter)), "")


def mtp_layers_of(model: "Model") -> tuple[Layer, ...]:
    """Return a layer for each depth of multi-token prediction."""
    if not model.mtp_layers:
        return ()
    blocks = [block_of(model, letter) for letter in mtp_pattern(model)]
    norms = _norms(model, len(blocks))
    norms = replace(norms, count=norms.count + MTP_NORMS)
    return (Layer((norms, MtpProjection(hidden=model.hidden), *blocks)),) * model.mtp_layers


def block_of(model: "Model", letter: str, window: int | None = None) -> Block:
    """Return the model's block that this letter stands for. Only attention has a window."""
    if letter == ATTENTION:
        return _attention(model, window)
    if letter == EXPERTS:
        return _experts(model)
    if letter == MAMBA:
        return _mamba(model)
    if letter == DELTANET:
        return _deltanet(model)
    if letter == CONVOLUTION:
        return ShortConvolution(hidden=model.hidden, conv_kernel=model.conv_kernel)
    assert letter == MLP, f"{letter} stands for no block"
    return _mlp(model, model.ffn_hidden)


def scans_of(model: "Model") -> list[Mamba | GatedDeltaNet]:
    """Return each kind of block with a scan that the model has."""
    scans: dict[str, Mamba | GatedDeltaNet] = {MAMBA: _mamba(model), DELTANET: _deltanet(model)}
    return [scan for letter, scan in scans.items() if model.has(letter)]


def _norms(model: "Model", blocks: int) -> Norms:
    """Return the norms of a layer of so many blocks."""
    per_block = 2 if model.pre_norms and model.post_norms else 1
    return Norms(
        hidden=model.hidden,
        count=blocks * per_block,
        norm=model.norm,
        sums=blocks,
        dropout=model.dropout > 0,
    )


def _mamba(model: "Model") -> Mamba:
    return Mamba(
        hidden=model.hidden,
        heads=model.mamba_heads,
        head_dim=model.mamba_head_dim,
        state=model.mamba_state,
        groups=model.mamba_groups,
        conv_kernel=model.conv_kernel,
    )


def _deltanet(model: "Model") -> GatedDeltaNet:
    return GatedDeltaNet(
        hidden=model.hidden,
        key_heads=model.delta_key_heads,
        value_heads=model.delta_value_heads,
        key_dim=model.delta_key_dim,
        value_dim=model.delta_value_dim,
        conv_kernel=model.conv_kernel,
    )


def _attention(model: "Model", window: int | None) -> Attention:
    shared: dict[str, Any] = {
        "hidden": model.hidden,
        "heads": model.heads,
        "kv_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "v_head_dim": None if model.v_head_dim == model.head_dim else model.v_head_dim,
        "gated": model.attention_gate,
        "window": window,
        "rotary": model.learned_positions is None and model.rope_share > 0,
        "sinks": model.attention_sinks,
        "qk_norm": model.qk_norm,
        "norm": model.norm,
        "qkv_bias": model.qkv_bias,
        "out_bias": model.out_bias,
        "dropout": model.dropout > 0,
    }
    if model.kv_lora_rank is None:
        return Attention(**shared)
    shared |= {
        "kv_rank": model.kv_lora_rank,
        "query_rank": model.q_lora_rank,
        "rope_head_dim": model.rope_head_dim,
    }
    if model.index_topk is None:
        return LatentAttention(**shared)
    return SparseAttention(
        **shared,
        index_heads=model.index_heads,
        index_head_dim=model.index_head_dim,
        topk=model.index_topk,
    )


def _mlp(model: "Model", width: int, path: str = "mlp") -> Mlp:
    return Mlp(
        hidden=model.hidden,
        width=width,
        gated=model.gated_mlp,
        activation=model.activation,
        bias=model.mlp_bias,
        path=path,
    )


def _experts(model: "Model") -> Experts:
    shared_width = model.shared_expert_ffn_hidden
    expert = _mlp(model, model.expert_ffn_hidden)
    routing: dict[str, Any] = {
        "count": model.experts,
        "per_token": model.experts_per_token,
        "shared": _mlp(model, shared_width, "mlp.shared") if shared_width else None,
        "shared_gate": model.shared_expert_gate,
    }
    if model.moe_latent is None:
        return Experts(expert=expert, **routing)
    narrow_expert = replace(expert, hidden=model.moe_latent)
    return LatentExperts(expert=narrow_expert, token_width=model.hidden, **routing)
