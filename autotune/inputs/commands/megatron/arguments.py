"""Work out from a command's flags the arguments that Megatron would print at its start."""

import re
from contextlib import suppress
from typing import Any

from autotune.frameworks.megatron.arguments import MOMENT_DTYPES
from autotune.frameworks.megatron.hybrid import CHUNK_SEPARATOR, MTP_SEPARATOR
from autotune.frameworks.megatron.kept import USUAL
from autotune.frameworks.megatron.keys import OFF_SWITCHES, RENAMED_FLAGS, Arguments, flag_of
from autotune.frameworks.megatron.stages import END_STAGES, layout_chunks
from autotune.inputs.commands.words import flag_name
from autotune.inputs.shell.unresolved import is_unresolved, shown
from autotune.schema.errors import BadInput

RECIPE_DEFAULTS: Arguments = {
    "micro_batch_size": None,
    "tensor_model_parallel_size": 1,
    "context_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "num_layers_per_virtual_pipeline_stage": None,
    "num_virtual_stages_per_pipeline_rank": None,
    "pipeline_model_parallel_layout": None,
    "num_distributed_optimizer_instances": 1,
    "data_parallel_sharding_strategy": "optim_grads_params",
    "recompute_granularity": None,
    "recompute_method": None,
    "recompute_num_layers": None,
    "optimizer": "adam",
    "layer_wise_param_layout": "padded",
    "main_grads_dtype": "fp32",
    "fp8": None,
    "fp8_recipe": "delayed",
    "fp4": None,
    "fp4_recipe": "nvfp4",
    "num_layers_at_start_in_bf16": 1,
    "num_layers_at_end_in_bf16": 1,
    "cpu_offloading_num_layers": 0,
    **dict.fromkeys(("sequence_parallel", "tp_comm_overlap", "cross_entropy_loss_fusion"), False),
    **dict.fromkeys(("use_distributed_optimizer", "use_megatron_fsdp", "use_custom_fsdp"), False),
    **dict.fromkeys(
        ("overlap_grad_reduce", "overlap_param_gather", "optimizer_cpu_offload"), False
    ),
    **dict.fromkeys(("bf16", "fp16", "first_last_layers_bf16", "recompute_activations"), False),
    **dict.fromkeys(("accumulate_allreduce_grads_in_fp32", "grad_reduce_in_bf16"), False),
    "use_precision_aware_optimizer": False,
    **dict.fromkeys(MOMENT_DTYPES, "fp32"),
    "optimizer_offload_fraction": 1.0,
    **dict.fromkeys(END_STAGES),
    "expert_tensor_parallel_size": None,
    "moe_token_dispatcher_type": "alltoall",
    "moe_flex_dispatcher_backend": "deepep",
    "recompute_modules": ["core_attn"],
    **dict.fromkeys(("moe_grouped_gemm", "torch_fsdp2_reshard_after_forward"), True),
    **dict.fromkeys(("overlap_moe_expert_parallel_comm", "fp8_param_gather"), False),
    "use_torch_fsdp2": False,
}
"""Megatron's default for each argument that decides the recipe."""

MODEL_DEFAULTS: Arguments = {
    **dict.fromkeys(("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size")),
    **dict.fromkeys(("kv_channels", "max_position_embeddings", "vocab_size", "padded_vocab_size")),
    **dict.fromkeys(("window_size", "window_attn_skip_freq", "q_lora_rank", "num_experts")),
    **dict.fromkeys(("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size")),
    **dict.fromkeys(("moe_router_num_groups", "moe_router_group_topk")),
    **dict.fromkeys(("moe_router_topk_scaling_factor", "activation_func_clamp_value")),
    **dict.fromkeys(("swiglu", "quick_geglu", "squared_relu", "openai_gelu"), False),
    **dict.fromkeys(("group_query_attention", "multi_latent_attention", "qk_layernorm"), False),
    **dict.fromkeys(("disable_bias_linear", "add_qkv_bias", "moe_router_pre_softmax"), False),
    **dict.fromkeys(("untie_embeddings_and_output_weights", "no_position_embedding"), False),
    **dict.fromkeys(("use_rotary_position_embeddings", "no_bias_gelu_fusion"), False),
    **dict.fromkeys(("hybrid_layer_pattern", "hybrid_override_pattern")),
    **dict.fromkeys(("mamba_num_heads", "moe_latent_size")),
    **dict.fromkeys(("attention_output_gate", "moe_shared_expert_gate"), False),
    "mamba_head_dim": 64,
    "mamba_state_dim": 128,
    "mamba_num_groups": 8,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rotary_percent": 1.0,
    "num_query_groups": 1,
    "normalization": "LayerNorm",
    "norm_epsilon": 1e-5,
    "position_embedding_type": "learned_absolute",
    "rotary_base": 10_000,
    "softmax_type": "vanilla",
    "kv_lora_rank": 32,
    "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64,
    "v_head_dim": 128,
    "moe_layer_freq": 1,
    "moe_router_topk": 2,
    "moe_router_score_function": "softmax",
}
"""Megatron's default for each flag that describes the model."""

JOB_DEFAULTS: Arguments = {
    **dict.fromkeys(("seq_length", "global_batch_size", "train_iters", "train_samples", "lr")),
    "clip_grad": 1.0,
    "adam_eps": 1e-8,
    "seed": 1234,
    **dict.fromkeys(("attention_dropout", "hidden_dropout"), 0.1),
}
"""Megatron's default for each argument that describes the job."""

DEFAULTS: Arguments = {
    **{name: None if callable(usual) else usual for name, usual in USUAL.items()},
    **RECIPE_DEFAULTS,
    **MODEL_DEFAULTS,
    **JOB_DEFAULTS,
}
ARGUMENT_BY_FLAG = {flag_name(flag): name for name, flag in (RENAMED_FLAGS | OFF_SWITCHES).items()}
LISTS = (
    *("recompute_modules", "offload_modules", "cuda_graph_modules", "cuda_graph_scope"),
    *("cp_comm_type", "hierarchical_context_parallel_sizes"),
)
WHOLE_NUMBER = re.compile(
    r".*(_size|_layers|_iters|_samples|_stage|_rank|_instances|_length|_heads|_experts)"
)


def stated_arguments(flags: dict[str, list[str]]) -> tuple[Arguments, dict[str, str]]:
    """Return the arguments that the flags state, and the source of each that is not resolved."""
    stated: Arguments = {}
    unresolved = {}
    for flag, words in flags.items():
        name = ARGUMENT_BY_FLAG.get(flag, flag)
        if name in OFF_SWITCHES:
            stated[name] = flag == name
        elif isinstance(DEFAULTS.get(name), bool):
            stated[name] = True
        elif words and is_unresolved(words[0]):
            unresolved[name] = shown(words[0])
        elif name in LISTS:
            stated[name] = [word for word in words if not is_unresolved(word)]
        elif name in DEFAULTS:
            stated[name] = _value(name, words)
        else:
            stated[name] = words[0] if words else True
    return stated, unresolved


def final_arguments(stated: Arguments, devices: int | None) -> Arguments:
    """Return all arguments, with the defaults and the changes of Megatron's `validate_args`."""
    arguments = DEFAULTS | stated
    tp, cp, pp = (
        arguments[f"{kind}_parallel_size"] for kind in ("tensor_model", "context", "pipeline_model")
    )
    if arguments["expert_tensor_parallel_size"] is None:
        arguments["expert_tensor_parallel_size"] = tp
    expert_sizes = (arguments[f"expert_{kind}_parallel_size"] for kind in ("model", "tensor"))
    if min(tp, cp, pp, *expert_sizes) < 1:
        raise BadInput("Each of Megatron's parallel sizes must be at least 1.")
    arguments["num_layers"] = arguments["num_layers"] or _whole(stated.get("encoder_num_layers"))
    pattern = arguments["hybrid_layer_pattern"] or arguments["hybrid_override_pattern"]
    if pattern:
        arguments["hybrid_layer_pattern"] = str(pattern)
        arguments["num_layers"] = len(_main_pattern(arguments).replace(CHUNK_SEPARATOR, ""))
    arguments["seq_length"] = arguments["seq_length"] or _whole(stated.get("encoder_seq_length"))
    arguments["virtual_pipeline_model_parallel_size"] = _virtual_stages(arguments)
    arguments["sequence_parallel"] = arguments["sequence_parallel"] and tp > 1
    if devices:
        arguments["data_parallel_size"] = devices // (tp * cp * pp)
    if arguments["recompute_activations"]:
        arguments["recompute_granularity"] = "selective"
    if arguments["use_rotary_position_embeddings"]:
        arguments["position_embedding_type"] = "rope"
    if arguments["bf16"]:
        is_fp32 = arguments["main_grads_dtype"] == "fp32" and not arguments["grad_reduce_in_bf16"]
        arguments["accumulate_allreduce_grads_in_fp32"] = is_fp32
    return arguments


def _value(name: str, words: list[str]) -> Any:
    if not words:
        raise BadInput(f"--{flag_of(name)} needs a value.")
    word, default = words[0], DEFAULTS[name]
    with suppress(ValueError):
        return int(word)
    needs_whole_number = name != "window_size" and WHOLE_NUMBER.fullmatch(name)
    if needs_whole_number or (isinstance(default, int) and name != "moe_layer_freq"):
        raise BadInput(f"--{flag_of(name)} {word} must be a whole number.")
    with suppress(ValueError):
        return float(word)
    if isinstance(default, float):
        raise BadInput(f"--{flag_of(name)} {word} must be a number.")
    return word


def _whole(word: object) -> int | None:
    return int(word) if isinstance(word, str) and word.isdecimal() else None


def _main_pattern(arguments: Arguments) -> str:
    """Return a hybrid's pattern without its depths of multi-token prediction."""
    return str(arguments["hybrid_layer_pattern"]).partition(MTP_SEPARATOR)[0]


def _virtual_stages(arguments: Arguments) -> int | None:
    pp = arguments["pipeline_model_parallel_size"]
    stages = arguments["num_virtual_stages_per_pipeline_rank"]
    if arguments["hybrid_layer_pattern"]:
        stages = len(_main_pattern(arguments).split(CHUNK_SEPARATOR)) // pp
    elif layout := arguments["pipeline_model_parallel_layout"]:
        stages = len(layout_chunks(str(layout))) // pp
    elif layers_per_chunk := arguments["num_layers_per_virtual_pipeline_stage"]:
        if arguments["num_layers"] is None:
            raise BadInput("--num-layers-per-virtual-pipeline-stage needs a known --num-layers.")
        ends = (arguments[f"account_for_{end}_in_pipeline_split"] for end in ("embedding", "loss"))
        stages = (arguments["num_layers"] + sum(ends)) // (pp * layers_per_chunk)
    return stages if stages and stages > 1 else None
