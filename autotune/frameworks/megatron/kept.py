"""These arguments of Megatron bear on speed or memory, and no recipe field holds them.

A baseline's values for them are kept, and go with every recipe that they suit.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from autotune.frameworks.megatron.arguments import (
    MOMENT_DTYPES,
    known_modules,
    overwrites_logits,
    state_dtype,
    uses_megatron_fsdp,
    zero_stage,
)
from autotune.frameworks.megatron.attention import BACKEND, VERSION, is_held_by_the_kernel
from autotune.frameworks.megatron.experts import dispatcher_of
from autotune.frameworks.megatron.hybrid import CHUNK_SEPARATOR, PATTERN
from autotune.frameworks.megatron.keys import (
    LAYOUT,
    OFF_SWITCHES,
    TARGET_NAME,
    VIRTUAL_STAGES,
    Arguments,
    Flags,
    flag_of,
)
from autotune.frameworks.megatron.stages import (
    COUNTED_ENDS,
    END_STAGES,
    LAYOUT_ARGUMENT,
    says_more_than_a_recipe,
)
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.kept import KeptSettings
from autotune.schema.recipe import SIMPLEST, Recipe
from autotune.schema.recompute_modules import recomputed_modules


@dataclass(frozen=True)
class Group:
    """The arguments in a group suit the same recipes."""

    usual: Arguments
    """The value that each has in an export, or a function that tells it from all the arguments."""
    matters: Callable[[Arguments], object] = lambda _: True
    """It says whether they have any effect. A log prints them even where they have none."""
    tied_to: tuple[str, ...] = ()
    """These recipe fields must have the baseline's values."""
    needs: Callable[..., bool] = lambda: True
    """It says whether Megatron takes them with a recipe. Its parameters are recipe fields."""
    replaces: tuple[str, ...] = ()
    """The export's flags that give way to them."""

    @property
    def reads(self) -> tuple[str, ...]:
        """The recipe fields that `needs` reads."""
        return tuple(inspect.signature(self.needs).parameters)

    def suits(self, recipe: Recipe, baseline: Recipe) -> bool:
        """Return whether the arguments go with the recipe. They always go with the baseline."""
        is_alike = all(recipe.values[field] == baseline.values[field] for field in self.tied_to)
        return is_alike and (self._is_met_by(recipe) or not self._is_met_by(baseline))

    def _is_met_by(self, recipe: Recipe) -> bool:
        return self.needs(*(getattr(recipe, field) for field in self.reads))


def _off(*names: str) -> Arguments:
    return dict.fromkeys(names, False)


def _on(*names: str) -> Arguments:
    return dict.fromkeys(names, True)


def _unset(*names: str) -> Arguments:
    return dict.fromkeys(names)


def _has_experts(arguments: Arguments) -> object:
    return arguments.get("num_experts", True)


def _usual_dispatcher_type(arguments: Arguments) -> str:
    dispatcher = dispatcher_of(arguments)
    return dispatcher if dispatcher in ("alltoall", "allgather") else "flex"


def _usual_flex_backend(arguments: Arguments) -> str:
    return "hybridep" if dispatcher_of(arguments) == "hybridep" else "deepep"


def _leaves_shared_experts(
    moe_dispatcher: str, recompute_modules: str | None, moe_overlap: bool
) -> bool:
    """Return whether the shared experts are free to run beside the dispatch."""
    is_recomputed = "shared_experts" in recomputed_modules(recompute_modules)
    return moe_dispatcher != "allgather" and not is_recomputed and not moe_overlap


def _can_overlap_experts(ep: int, recompute: str, pp: int, vpp: int) -> bool:
    return ep > 1 and recompute != "full" and (pp == 1 or vpp > 1)


def _can_gather_quantised(zero: int, offload: str) -> bool:
    return zero > 0 and "optimizer" not in offload


def _usual_fp8_format(arguments: Arguments) -> str:
    return "e4m3" if arguments.get("fp8_recipe") in ("blockwise", "mxfp8") else "hybrid"


def _usual_fp8_recipe(arguments: Arguments) -> object:
    return "tensorwise" if arguments["fp8_recipe"] == "delayed" else arguments["fp8_recipe"]


def _is_held_by_fields(arguments: Arguments) -> bool:
    """Return whether the optimizer is precision-aware, with no dtype that the recipe lacks."""
    held = dict.fromkeys(MOMENT_DTYPES, state_dtype(arguments))
    held |= dict.fromkeys(("main_params_dtype", "main_grads_dtype"), "fp32")
    return all(arguments.get(name, "fp32") == dtype for name, dtype in held.items()) and bool(
        arguments.get("use_precision_aware_optimizer")
    )


def _has_precision_aware_flag(offload: str, precision_aware_optimizer: bool) -> bool:
    return precision_aware_optimizer or "optimizer" in offload


UNEVEN_STAGES = Group(
    _unset(LAYOUT_ARGUMENT, *END_STAGES) | _off(*COUNTED_ENDS),
    matters=says_more_than_a_recipe,
    tied_to=("pp", "vpp", "stage_layers"),
    replaces=(LAYOUT,),
)
GROUPS = (
    # The optimizer
    Group(
        dict.fromkeys(MOMENT_DTYPES, state_dtype)
        | {"main_params_dtype": "fp32", "use_precision_aware_optimizer": _is_held_by_fields},
        tied_to=("optimizer", "optimizer_state_dtype"),
        needs=_has_precision_aware_flag,
    ),
    Group(
        {"main_grads_dtype": "fp32"},
        tied_to=("optimizer", "grad_dtype"),
        needs=_has_precision_aware_flag,
    ),
    Group(
        _off("overlap_cpu_optimizer_d2h_h2d", "use_torch_optimizer_for_cpu_offload")
        | _on("pin_cpu_grads", "pin_cpu_params"),
        matters=lambda arguments: arguments.get("optimizer_cpu_offload"),
        needs=lambda offload: "optimizer" in offload,
    ),
    # Data parallelism
    Group(
        {"overlap_param_gather": lambda arguments: arguments.get("overlap_grad_reduce", True)},
        matters=lambda arguments: zero_stage(arguments) == 1,
        tied_to=("dp_overlap",),
    ),
    Group(_off("overlap_param_gather_with_optimizer_step"), tied_to=("zero", "pp", "vpp")),
    Group(
        _unset("ddp_bucket_size", "ddp_num_buckets")
        | _off("ddp_average_in_collective", "ddp_pad_buckets_for_high_nccl_busbw", "use_sharp")
        | _off("use_tp_pp_dp_mapping")
    ),
    Group(_off("init_model_with_meta_device"), matters=lambda arguments: zero_stage(arguments) < 2),
    Group(
        _off("fsdp_double_buffer", "keep_fp8_transpose_cache")
        | {"outer_dp_sharding_strategy": "no_shard"},
        matters=uses_megatron_fsdp,
        tied_to=("zero", "shard_group"),
    ),
    # Pipelines
    UNEVEN_STAGES,
    Group(
        _on("overlap_p2p_comm"),
        matters=lambda arguments: arguments.get("virtual_pipeline_model_parallel_size"),
        needs=lambda pp, vpp: pp > 2 or vpp == 1,
    ),
    Group(
        _off("defer_embedding_wgrad_compute") | {"wgrad_deferral_limit": 0},
        needs=lambda pp, zero: pp > 1 and zero <= 1,
    ),
    # Context parallelism
    Group(
        {"cp_comm_type": ["p2p"], "hierarchical_context_parallel_sizes": None},
        matters=lambda arguments: arguments.get("context_parallel_size", 1) > 1,
        tied_to=("tp", "cp"),
    ),
    # Activations
    Group(  # The list is kept only if it has a module that no recipe names.
        {"recompute_modules": known_modules},
        matters=lambda arguments: arguments["recompute_granularity"] == "selective",
        tied_to=("recompute", "recompute_modules"),
    ),
    Group(
        {"recompute_num_layers": 1},
        matters=lambda arguments: arguments.get("recompute_method") == "uniform",
        tied_to=("recompute", "recompute_share", "stage_recompute", "pp", "vpp", "stage_layers"),
    ),
    Group(
        _off("distribute_saved_activations"),
        tied_to=("recompute", "sequence_parallel"),
        needs=lambda tp: tp > 1,
    ),
    Group(_off("moe_layer_recompute"), tied_to=("recompute",)),
    Group(
        {"cpu_offloading_num_layers": lambda arguments: arguments["num_layers"] - 1},
        # `offload_share` holds it, unless that is the optimizer's.
        matters=lambda arguments: (
            arguments.get("cpu_offloading_num_layers") and arguments.get("optimizer_cpu_offload")
        ),
        needs=lambda offload: "activations" in offload,
    ),
    Group(
        {"fine_grained_activation_offloading": False, "offload_modules": None}
        | {"activation_offload_fraction": 1.0},
        tied_to=("offload",),
        needs=lambda recompute: recompute != "full",
        replaces=("cpu-offloading-num-layers",),
    ),
    # Experts
    Group(
        _unset("moe_router_dtype", "moe_expert_capacity_factor")
        | _off("moe_permute_fusion", "moe_router_fusion")
        | _off("moe_pad_expert_input_to_capacity", "moe_router_force_load_balancing"),
        matters=_has_experts,
    ),
    Group(_off("moe_shared_expert_overlap"), matters=_has_experts, needs=_leaves_shared_experts),
    Group(
        {"moe_token_dispatcher_type": _usual_dispatcher_type}
        | {"moe_flex_dispatcher_backend": _usual_flex_backend}
        | _off("moe_enable_deepep")
        | _unset("moe_flex_dispatcher_num_sms"),
        matters=_has_experts,
        tied_to=("moe_dispatcher",),
        needs=lambda tp, ep: tp * ep > 1,
    ),
    Group(_off("delay_wgrad_compute"), tied_to=("moe_overlap",), needs=_can_overlap_experts),
    # Precision
    Group(
        {"fp8": _usual_fp8_format, "fp8_recipe": _usual_fp8_recipe, "fp8_margin": 0}
        | {"fp8_amax_history_len": 1, "fp8_amax_compute_algo": "most_recent", "fp8_wgrad": True}
        | _off("moe_router_padding_for_quantization", "moe_router_padding_for_fp8"),
        matters=lambda arguments: arguments.get("fp8"),
        tied_to=("precision", "scaling"),
    ),
    Group(
        _off("fp4_param_gather", "reuse_grad_buf_for_mxfp8_param_ag"),
        tied_to=("precision", "fp8_param_gather"),
        needs=_can_gather_quantised,
    ),
    Group(
        {"num_layers_at_start_in_bf16": 0},
        matters=lambda arguments: arguments.get("first_last_layers_bf16"),
        tied_to=("precision",),
    ),
    Group(  # An export turns this on only for layers at the end.
        {"first_last_layers_bf16": False, "num_layers_at_end_in_bf16": 1},
        matters=lambda arguments: arguments.get("num_layers_at_end_in_bf16") == 0,
        tied_to=("precision", "bf16_last_layers"),
    ),
    # Kernels and the host
    Group(  # `cuda_graphs` says only whether there are any. These say which.
        {"cuda_graph_impl": "none", "cuda_graph_modules": None, "cuda_graph_scope": "full"}
        | _off("enable_cuda_graph", "external_cuda_graph"),
        tied_to=("cuda_graphs",),
        needs=lambda recompute, offload: recompute != "full" and "activations" not in offload,
        replaces=("cuda-graph-impl", "cuda-graph-modules"),
    ),
    Group(
        {BACKEND: "auto"},
        matters=lambda arguments: not is_held_by_the_kernel(BACKEND, arguments),
        tied_to=("attention_kernel",),
    ),
    Group(  # Without --attention-backend flash, Transformer Engine may still pick cuDNN.
        _unset(VERSION),
        matters=lambda arguments: not is_held_by_the_kernel(VERSION, arguments),
        tied_to=("attention_kernel",),
    ),
    Group(
        {"cross_entropy_fusion_impl": "native"},
        matters=lambda arguments: not overwrites_logits(arguments),
        tied_to=("loss_kernel",),
    ),
    Group(  # `model.dropout` holds one value for both.
        _unset("attention_dropout", "hidden_dropout"),
        matters=lambda arguments: (
            arguments.get("attention_dropout") != arguments.get("hidden_dropout")
        ),
    ),
    Group(_unset("tp_comm_overlap_cfg"), needs=lambda tp_overlap: tp_overlap),
    Group(
        _on("apply_rope_fusion"),
        matters=lambda arguments: arguments.get("position_embedding_type") == "rope",
    ),
    Group(
        _on("gradient_accumulation_fusion"),
        matters=lambda arguments: not uses_megatron_fsdp(arguments),
    ),
    Group(
        {"transformer_impl": "transformer_engine", "mtp_num_layers": None}
        | {"num_workers": 2, "manual_gc_interval": 0, "empty_unused_memory_level": 0}
        | _on("bias_dropout_fusion", "bias_swiglu_fusion", "masked_softmax_fusion")
        | _on("create_attention_mask_in_dataloader")
        | _off("manual_gc", "te_rng_tracker", "deterministic_mode", "fp32_residual_connection")
        | _off("attention_softmax_in_fp32", "use_transformer_engine_op_fuser")
    ),
)
USUAL: Arguments = {name: value for group in GROUPS for name, value in group.usual.items()}
# Recipe fields hold these now. Sweeps that were stored before that have them among their kept ones.
STORED_GROUPS = (
    Group(_on("overlap_grad_reduce"), replaces=("overlap-param-gather",)),
    Group(
        _off("use_torch_fsdp2") | _on("torch_fsdp2_reshard_after_forward"),
        tied_to=("zero",),
        needs=lambda ep, shard_group: ep == 1 and not shard_group,
        replaces=(
            *("use-megatron-fsdp", "data-parallel-sharding-strategy", "ckpt-format"),
            *("megatron-fsdp-main-grads-dtype", "use-distributed-optimizer"),
            *("overlap-param-gather", "init-model-with-meta-device"),
        ),
    ),
    Group(_off("overlap_moe_expert_parallel_comm"), needs=_can_overlap_experts),
    Group(_unset("expert_tensor_parallel_size"), tied_to=("tp", "pp", "ep")),
    Group({"optimizer_offload_fraction": 1.0}, needs=lambda offload: "optimizer" in offload),
    Group(_off("fp8_param_gather"), tied_to=("precision",), needs=_can_gather_quantised),
)


def kept_settings(fields: dict[str, Any], arguments: Arguments) -> KeptSettings | None:
    """Return the arguments that an export of these recipe fields would not give, if any.

    The result is empty, and not None, if earlier releases read these fields otherwise.
    """
    kept = {}
    for group in GROUPS:
        if not group.matters(arguments):
            continue
        for name, usual in group.usual.items():
            value = arguments.get(name)
            if value in (None, []):
                continue
            if value != (usual(arguments) if callable(usual) else usual):
                kept[name] = value
    is_read_anew = fields.get("attention_kernel") in NAMED_KERNELS or "balanced_muon" in fields
    if not (kept or is_read_anew):
        return None
    made_for = {field: value for field, value in fields.items() if value is not None}
    return KeptSettings(target=TARGET_NAME, arguments=kept, made_for=made_for)


def with_kept_settings(fields: dict[str, Any], arguments: Arguments) -> dict[str, Any]:
    """Return the `baseline` section: these recipe fields, and what is kept of the arguments."""
    kept = kept_settings(fields, arguments)
    if fields.get("balanced_muon"):  # As Megatron's default, it yields to baseline.optimizer=adamw.
        fields = fields | {"balanced_muon": None}
    return fields if kept is None else fields | {"kept": asdict(kept)}


def with_kept_flags(values: Flags, kept: KeptSettings | None, recipe: Recipe) -> Flags:
    """Return the recipe's flags with those of the kept settings that suit it."""
    if kept is None:
        return values
    values = dict(values)
    for group, arguments in _groups(kept, recipe, suiting=True):
        values |= dict.fromkeys(group.replaces)
        for name, value in arguments.items():
            values.pop(name.replace("_", "-"), None)
            values[flag_of(name)] = not value if name in OFF_SWITCHES else value
        if group is UNEVEN_STAGES and PATTERN in values:  # They take the separators' place.
            values[PATTERN] = str(values[PATTERN]).replace(CHUNK_SEPARATOR, "")
        elif group is UNEVEN_STAGES:  # A layout has the virtual stages in it.
            values[VIRTUAL_STAGES] = None if values[LAYOUT] or recipe.vpp == 1 else recipe.vpp
    layout, depth = values.get(LAYOUT), values.get("mtp-num-layers")
    if isinstance(layout, str) and isinstance(depth, int) and "m" not in layout:
        values[LAYOUT] = layout.replace("L", "m" * depth + "L")
    return values


def unsuited_settings(kept: KeptSettings, recipe: Recipe) -> list[str]:
    """Return the names of the kept settings that do not go with the recipe."""
    return [name for _, arguments in _groups(kept, recipe, suiting=False) for name in arguments]


def kept_environment(values: Flags) -> dict[str, str]:
    """Return the variables without which Megatron refuses some of these flags."""
    return {"NVTE_CPU_OFFLOAD_V1": "1"} if values.get("fine-grained-activation-offloading") else {}


def _groups(
    kept: KeptSettings, recipe: Recipe, *, suiting: bool
) -> Iterator[tuple[Group, Arguments]]:
    """Yield the groups that suit the recipe, or those that do not, with their kept values."""
    made_for: dict[str, Any] = kept.made_for
    baseline = replace(SIMPLEST, **made_for)
    # An argument that a user added to a saved config goes with every recipe.
    groups = (*STORED_GROUPS, *GROUPS)
    known = {name for group in groups for name in group.usual}
    others = Group(_unset(*(name for name in kept.arguments if name not in known)))
    for group in (*groups, others):
        arguments = {name: kept.arguments[name] for name in group.usual if name in kept.arguments}
        if arguments and group.suits(recipe, baseline) == suiting:
            yield group, arguments
