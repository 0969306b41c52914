"""torchtitan builds each family of models with functions of its own. The export calls those."""

from dataclasses import dataclass

from autotune.frameworks.source import Code, call
from autotune.schema.layer_pattern import ATTENTION, DELTANET, EXPERTS, MLP
from autotune.schema.model import Model


@dataclass(frozen=True)
class Family:
    """These are the names by which torchtitan knows a family."""

    package: str
    model_class: str
    rope_class: str
    dense_builder: str | None
    moe_builder: str | None


LLAMA3 = Family("llama3", "Llama3Model", "ComplexRoPE", "_build_llama3_layers", None)
QWEN3 = Family(
    "qwen3", "Qwen3Model", "CosSinRoPE", "_build_qwen3_layers", "_build_qwen3_moe_layers"
)
QWEN3_5 = Family(
    "qwen3_5", "Qwen35Model", "MRoPE", "_build_qwen35_layers", "_build_qwen35_moe_layers"
)
DEEPSEEK_V3 = Family("deepseek_v3", "DeepSeekV3Model", "ComplexRoPE", None, "_build_dsv3_layers")
GPT_OSS = Family("gpt_oss", "GptOssModel", "CosSinRoPE", None, "_build_gptoss_layers")


def family_of(model: Model) -> Family:
    """Return the family from whose layers the export builds this model."""
    if model.kv_lora_rank:
        return DEEPSEEK_V3
    if model.attention_sinks:
        return GPT_OSS
    if model.has(DELTANET):
        return QWEN3_5
    return QWEN3 if model.qk_norm == "per_head" else LLAMA3


def layers_builder(model: Model) -> str | None:
    """Return the function that builds the model's layers, if its family has one."""
    family = family_of(model)
    return family.moe_builder if model.experts else family.dense_builder


def attention_interval(model: Model) -> int | None:
    """Return n if every nth layer has attention and the others DeltaNet, as in Qwen 3.5."""
    mixers, mlps = model.pattern[::2], model.pattern[1::2]
    interval = mixers.find(ATTENTION) + 1
    repeated = (DELTANET * (interval - 1) + ATTENTION) * model.layers
    has_one_mlp = mlps == (EXPERTS if model.experts else MLP) * model.layers
    return interval if interval and has_one_mlp and repeated.startswith(mixers) else None


def layer_sizes(model: Model) -> dict[str, object]:
    """Return the arguments of `layers_builder` that every release takes alike."""
    family = family_of(model)
    sizes: dict[str, object] = {"n_layers": model.layers, "dim": model.hidden}
    if family is DEEPSEEK_V3:
        return sizes | _deepseek_sizes(model)
    experts = {"num_experts": model.experts, "top_k": model.experts_per_token}
    if family is GPT_OSS:
        return sizes | {"hidden_dim": model.expert_ffn_hidden, **experts}
    sizes |= {"n_heads": model.heads, "n_kv_heads": model.kv_heads}
    if family is not LLAMA3:
        sizes["head_dim"] = model.head_dim
    if family is QWEN3_5:
        sizes |= _qwen3_5_sizes(model)
    if model.experts:
        return sizes | {"moe_hidden_dim": model.expert_ffn_hidden, **experts}
    return sizes | {"hidden_dim": model.ffn_hidden}


def _deepseek_sizes(model: Model) -> dict[str, object]:
    by_group = model.routes_by_group
    return {
        "n_dense_layers": model.dense_layers,
        "n_heads": model.heads,
        "q_lora_rank": model.q_lora_rank or 0,
        "kv_lora_rank": model.kv_lora_rank,
        "qk_nope_head_dim": model.head_dim,
        "qk_rope_head_dim": model.rope_head_dim,
        "v_head_dim": model.v_head_dim or model.head_dim,
        "mscale": 1.0,
        "dense_hidden_dim": model.ffn_hidden,
        "moe_hidden_dim": model.expert_ffn_hidden,
        "num_experts": model.experts,
        "num_shared_experts": model.shared_expert_ffn_hidden // model.expert_ffn_hidden,
        "router_top_k": model.experts_per_token,
        "router_num_expert_groups": model.expert_groups if by_group else None,
        "router_num_limited_groups": model.expert_groups_per_token if by_group else None,
        "router_route_scale": model.routing_scale,
        "router_route_norm": model.normalized_routing,
    }


def _qwen3_5_sizes(model: Model) -> dict[str, object]:
    return {
        "rotary_dim": _rope_dim(model),
        "n_key_heads": model.delta_key_heads,
        "n_value_heads": model.delta_value_heads,
        "key_head_dim": model.delta_key_dim,
        "value_head_dim": model.delta_value_dim,
        "full_attention_interval": attention_interval(model),
        "shared_expert_hidden_dim": model.shared_expert_ffn_hidden or None,
    }


def _rope_dim(model: Model) -> int:
    return model.rope_head_dim if model.kv_lora_rank else round(model.head_dim * model.rope_share)


def rope(model: Model, **length: int) -> Code:
    """Return the config of the rotary embedding. Each release has its own name for the length."""
    family, dim = family_of(model), _rope_dim(model)
    sections = None
    if family is QWEN3_5:  # For text, the three sections have the same positions.
        sections = [len(range(start, dim // 2, 3)) for start in range(3)]
    name = f"family.{family.rope_class}.Config"
    return call(name, dim=dim, **length, theta=model.rope_theta, mrope_section=sections)


def embedding(model: Model, sharding: str | None = None) -> Code:
    """Return the config of the token embedding."""
    init = "_EMBEDDING_SKIP_INIT" if model.tied_embeddings else "_EMBEDDING_INIT"
    return call(
        "family.Embedding.Config",
        num_embeddings=model.vocab,
        embedding_dim=model.hidden,
        param_init=Code(f"family.{init}"),
        sharding_config=sharding and Code(sharding),
    )


def final_norm(model: Model, sharding: str | None = None) -> Code:
    """Return the config of the norm before the head."""
    sharding_config = sharding and Code(sharding)
    if family_of(model) is QWEN3_5:
        return call("family._offset_norm", dim=model.hidden, sharding_config=sharding_config)
    return call(
        "family.RMSNorm.Config",
        normalized_shape=model.hidden,
        param_init=Code("family._NORM_INIT"),
        sharding_config=sharding_config,
    )


def head(model: Model, sharding: str | None = None) -> Code:
    """Return the config of the head."""
    init = "_LINEAR_INIT" if family_of(model) is QWEN3 else f"_output_linear_init({model.hidden})"
    return call(
        "family.Linear.Config",
        in_features=model.hidden,
        out_features=model.vocab,
        param_init=Code(f"family.{init}"),
        sharding_config=sharding and Code(sharding),
    )


def quantised_names(model: Model, bf16_last_layers: int) -> Code:
    """Return the source of a list of name parts that selects the linear layers to quantise.

    The head, the routers and the last layers stay in BF16.
    """
    layers = f"range({model.layers - bf16_last_layers})"
    if not model.experts:
        return Code(f"[f'layers.{{i}}.' for i in {layers}]")
    parts = ["attention", "shared_experts.w", "feed_forward.w"]
    return Code(repr(parts))
