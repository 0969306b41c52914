"""Build the blocks that the flat `model.*` keys describe."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from autotune.workload.blocks.attention import Attention
from autotune.workload.blocks.block import Block
from autotune.workload.blocks.embedding import Embedding, Head
from autotune.workload.blocks.experts import Experts
from autotune.workload.blocks.latent_attention import LatentAttention
from autotune.workload.blocks.mlp import Mlp
from autotune.workload.blocks.norms import Norms
from autotune.workload.stack import Layer, Stack

if TYPE_CHECKING:
    from autotune.schema.model import Model

ATTENTION, MLP, EXPERTS = "*", "-", "E"


@lru_cache(maxsize=1024)
def flat_stack(model: "Model") -> Stack:
    """Return the decoder that the flat keys describe."""
    count = 4 if model.pre_norms and model.post_norms else 2
    norms = Norms(hidden=model.hidden, count=count, norm=model.norm)
    layers = []
    for number in range(model.layers):
        has_experts = model.experts and number >= model.dense_layers
        attention = block_of(model, ATTENTION, model.window_of(number))
        layers.append(Layer((norms, attention, block_of(model, EXPERTS if has_experts else MLP))))
    vocab, hidden = model.vocab, model.hidden
    positions = (model.learned_positions or 0) * hidden
    return Stack(
        embedding=Embedding(vocab=vocab, hidden=hidden, other_parameters=positions),
        layers=tuple(layers),
        head=Head(vocab=vocab, hidden=hidden, norm=model.norm, tied=model.tied_embeddings),
    )


def block_of(model: "Model", letter: str, window: int | None = None) -> Block:
    """Return the model's block that this letter stands for. Only attention has a window."""
    if letter == ATTENTION:
        return _attention(model, window)
    if letter == EXPERTS:
        return _experts(model)
    return _mlp(model, model.ffn_hidden)


def _attention(model: "Model", window: int | None) -> Attention:
    shared: dict[str, Any] = {
        "hidden": model.hidden,
        "heads": model.heads,
        "kv_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "window": window,
        "rotary": model.learned_positions is None,
        "sinks": model.attention_sinks,
        "qk_norm": model.qk_norm,
        "norm": model.norm,
        "qkv_bias": model.qkv_bias,
        "out_bias": model.out_bias,
    }
    if model.kv_lora_rank is None:
        return Attention(**shared)
    return LatentAttention(
        **shared,
        kv_rank=model.kv_lora_rank,
        query_rank=model.q_lora_rank,
        rope_head_dim=model.rope_head_dim,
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
    return Experts(
        expert=_mlp(model, model.expert_ffn_hidden),
        count=model.experts,
        per_token=model.experts_per_token,
        shared=_mlp(model, shared_width, "mlp.shared") if shared_width else None,
    )
