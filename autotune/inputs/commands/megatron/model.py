"""Read the `model` section from Megatron's arguments."""

import re
from contextlib import suppress
from typing import Any

from autotune.frameworks.megatron.hybrid import read_pattern, scan_sizes
from autotune.frameworks.megatron.keys import Arguments
from autotune.inputs.files import read_mapping, user_path
from autotune.schema.errors import BadInput
from autotune.schema.layer_pattern import ATTENTION, EXPERTS

REQUIRED = ("num_layers", "hidden_size", "num_attention_heads")
# Any of these arguments gives the model layers that the `model` section cannot describe.
OTHER_ARCHITECTURES = (
    *("decoder_num_layers", "experimental_attention_variant"),
    *("heterogeneous_layers_config_path", "yaml_cfg"),
)
OTHER_PROGRAMS = re.compile(r"bert|t5|vlm|vision|retro")
HYBRID_PROGRAMS = re.compile(r"mamba|hybrid")
VOCAB_BY_TOKENIZER = {
    "GPT2BPETokenizer": 50_257,
    "Llama2Tokenizer": 32_000,
    "Llama3Tokenizer": 128_256,
}
ASSUMED_VOCAB = 2**17
# This matches one term of a pattern of layers, such as [0]*3 or [1,0].
PATTERN_TERM = re.compile(r"\[([01](?:,[01])*),?\](?:\*(\d{1,4}))?")


def model_section(arguments: Arguments, program: str) -> dict[str, Any] | None:
    """Return the model that the arguments describe, or None if they describe none that we can."""
    is_other = OTHER_PROGRAMS.search(program) or any(map(arguments.get, OTHER_ARCHITECTURES))
    if is_other or not all(map(arguments.get, REQUIRED)):
        return None
    hybrid = _hybrid(arguments)
    is_hybrid = HYBRID_PROGRAMS.search(program) or arguments.get("is_hybrid_model")
    if not hybrid and (is_hybrid or arguments["hybrid_layer_pattern"]):
        return None
    differences: list[str] = []
    has_biases = not arguments["disable_bias_linear"]
    is_learned = arguments["position_embedding_type"] == "learned_absolute"
    section = {
        "name": "megatron-gpt",
        "layers": arguments["num_layers"],
        "hidden": arguments["hidden_size"],
        "vocab": _vocab(arguments, differences),
        "norm": str(arguments["normalization"]).lower(),
        "norm_eps": arguments["norm_epsilon"],
        "qkv_bias": has_biases or arguments["add_qkv_bias"],
        "out_bias": has_biases,
        "mlp_bias": has_biases,
        "tied_embeddings": not arguments["untie_embeddings_and_output_weights"],
        "learned_positions": arguments["max_position_embeddings"] if is_learned else None,
        "rope_theta": arguments["rotary_base"],
        "mtp_layers": arguments["mtp_num_layers"] or 0,
        "dropout": _dropout(arguments, differences),
        **_mlp(arguments),
        **_attention(arguments),
    }
    if arguments["num_experts"] and EXPERTS in hybrid.get("layer_pattern", EXPERTS):
        section |= _experts(arguments, section["ffn_hidden"], differences)
    return section | hybrid | {"approximate": "; ".join(differences) or None}


def _hybrid(arguments: Arguments) -> dict[str, Any]:
    """Return a hybrid's keys, or none if it has no pattern whose blocks we know."""
    read = read_pattern(arguments["hybrid_layer_pattern"] or "")
    if read is None:
        return {}
    pattern, depth = read
    section: dict[str, Any] = {
        "name": "megatron-hybrid",
        "layer_pattern": pattern,
        "dense_layers": 0,
        "mtp_layers": depth or arguments["mtp_num_layers"] or 0,
    }
    if ATTENTION not in pattern and section["mtp_layers"]:
        return {}
    return section | scan_sizes(pattern, arguments)


def _vocab(arguments: Arguments, differences: list[str]) -> Any:
    if stated := arguments["vocab_size"] or arguments["padded_vocab_size"]:
        return stated
    with suppress(BadInput, KeyError):
        return len(read_mapping(user_path(str(arguments["vocab_file"]))))
    with suppress(BadInput, KeyError):
        folder = user_path(str(arguments["tokenizer_model"]))
        return read_mapping(folder / "config.json")["vocab_size"]
    tokenizer = arguments.get("tokenizer_type", "GPT2BPETokenizer")  # the default of older releases
    vocab = VOCAB_BY_TOKENIZER.get(tokenizer, ASSUMED_VOCAB)
    differences.append(f"no flag gives its vocabulary, so model.vocab={vocab} is assumed")
    return vocab


def _dropout(arguments: Arguments, differences: list[str]) -> float:
    dropouts = {float(arguments[name]) for name in ("attention_dropout", "hidden_dropout")}
    if len(dropouts) > 1:
        differences.append(f"its two dropouts differ, and both are estimated as {max(dropouts)}")
    return max(dropouts)


def _mlp(arguments: Arguments) -> dict[str, Any]:
    hidden = arguments["hidden_size"]
    default_width = int(4 * hidden * 2 / 3 / 64) * 64 if arguments["swiglu"] else 4 * hidden
    if arguments["swiglu"]:
        activation = "silu"
    elif arguments["quick_geglu"]:
        activation = "clamped_swiglu"
    elif arguments["squared_relu"]:
        activation = "relu2"
    elif arguments["disable_bias_linear"] or arguments["no_bias_gelu_fusion"]:
        activation = "gelu"
    else:
        activation = "gelu_tanh"  # as in the kernel that also adds the bias
    return {
        "ffn_hidden": arguments["ffn_hidden_size"] or default_width,
        "gated_mlp": arguments["swiglu"] or arguments["quick_geglu"],
        "activation": activation,
    }


def _attention(arguments: Arguments) -> dict[str, Any]:
    heads = arguments["num_attention_heads"]
    section = {
        "heads": heads,
        "kv_heads": arguments["num_query_groups"] if arguments["group_query_attention"] else heads,
        "head_dim": arguments["kv_channels"],
        "attention_sinks": arguments["softmax_type"] == "learnable",
    }
    if arguments["multi_latent_attention"]:
        if arguments["v_head_dim"] != arguments["qk_head_dim"]:
            section["v_head_dim"] = arguments["v_head_dim"]
        return section | {
            "head_dim": arguments["qk_head_dim"],
            "rope_head_dim": arguments["qk_pos_emb_head_dim"],
            "kv_lora_rank": arguments["kv_lora_rank"],
            "q_lora_rank": arguments["q_lora_rank"],
        }
    section["qk_norm"] = "per_head" if arguments["qk_layernorm"] else "none"
    section["attention_gate"] = arguments["attention_output_gate"]
    has_positions = arguments["position_embedding_type"] != "none"
    section["rope_share"] = arguments["rotary_percent"] if has_positions else 0
    if window := re.match(r"\(?(\d+)", str(arguments["window_size"])):
        section["sliding_window"] = int(window[1]) + 1  # Megatron's does not count the token itself
        layers, skips = arguments["num_layers"], arguments["window_attn_skip_freq"] or 0
        if isinstance(skips, int):
            section["full_attention_layers"] = layers // skips if skips else 0
        else:
            section["full_attention_layers"] = _pattern("window-attn-skip-freq", skips).count(0)
    return section


def _experts(arguments: Arguments, dense_width: int, differences: list[str]) -> dict[str, Any]:
    frequency = arguments["moe_layer_freq"]
    if isinstance(frequency, int):
        layers = range(arguments["num_layers"])
        has_experts = [int(layer % max(1, frequency) == 0) for layer in layers]
    else:
        has_experts = _pattern("moe-layer-freq", frequency)
    if has_experts != sorted(has_experts):
        differences.append("its dense layers are estimated as if they all came first")
    shared_width = arguments["moe_shared_expert_intermediate_size"] or 0
    return {
        "experts": arguments["num_experts"],
        "experts_per_token": arguments["moe_router_topk"],
        "expert_ffn_hidden": arguments["moe_ffn_hidden_size"] or dense_width,
        "shared_expert_ffn_hidden": shared_width,
        "shared_expert_gate": arguments["moe_shared_expert_gate"] and shared_width > 0,
        "moe_latent": arguments["moe_latent_size"],
        "dense_layers": has_experts.count(0),
        "router": "softmax" if arguments["moe_router_score_function"] == "softmax" else "sigmoid",
        "normalized_routing": (
            arguments["moe_router_score_function"] != "softmax"
            or not arguments["moe_router_pre_softmax"]
        ),
        "routing_scale": arguments["moe_router_topk_scaling_factor"] or 1.0,
        "expert_groups": arguments["moe_router_num_groups"] or 1,
        "expert_groups_per_token": arguments["moe_router_group_topk"] or 1,
    }


def _pattern(flag: str, expression: object) -> list[int]:
    """Return the list that an expression such as [0]*3+[1]*58 or ([1]+[0])*12 stands for."""

    def unrolled(text: str) -> str:
        terms = [PATTERN_TERM.fullmatch(term) for term in text.split("+")]
        lists = [",".join([term[1]] * int(term[2] or 1)) for term in terms if term]
        if len(lists) < len(terms):
            raise BadInput(f"--{flag} {expression} must be a number, or a list such as [0]+[1]*7.")
        return f"[{','.join(filter(None, lists))}]"

    text = str(expression).replace(" ", "")
    while group := re.search(r"\(([^()]*)\)", text):
        text = text[: group.start()] + unrolled(group[1]) + text[group.end() :]
    return [int(digit) for digit in re.findall(r"[01]", unrolled(text))]
