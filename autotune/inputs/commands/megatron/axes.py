"""Say which changes to a Megatron command are worth trying, and which its other flags forbid."""

from collections.abc import Iterator
from typing import Any, get_args

from autotune.frameworks.megatron.arguments import MOMENT_DTYPES
from autotune.frameworks.megatron.attention import ARGUMENTS_BY_KERNEL, VERSION
from autotune.frameworks.megatron.experts import FLEX_BACKEND, OVERLAP
from autotune.frameworks.megatron.hybrid import OLDER_PATTERN
from autotune.frameworks.megatron.kept import GROUPS
from autotune.frameworks.megatron.keys import CONNECTIONS, LAYOUT, MUON_LAYOUT, Arguments, flag_of
from autotune.inputs.commands.megatron.edits import FOLLOWERS
from autotune.inputs.commands.megatron.flags import MegatronFlags
from autotune.schema.recipe import SIMPLEST, Dispatcher
from autotune.schema.recompute_modules import RECOMPUTE_MODULES, combinations_of, recomputed_modules

SEARCHED = (
    *("tp", "cp", "pp", "micro_batch", "vpp", "pp_schedule", "ep", "sequence_parallel"),
    *("tp_overlap", "offload", "offload_share", "recompute", "recompute_share", "fused_loss"),
    *("expert_tp", "dp_overlap", "recompute_modules"),
)
SEARCHED_IF_THE_RELEASE_HAS = {
    "stage_layers": LAYOUT,
    "stage_recompute": LAYOUT,
    "moe_dispatcher": FLEX_BACKEND,
    "moe_overlap": OVERLAP,
    "cuda_graphs": "cuda-graph-impl",
    "fp8_param_gather": "fp8-param-gather",
    "precision_aware_optimizer": "use-precision-aware-optimizer",
}
# Each of these rules out other choices. So where a command has one, it is at least tried without.
ALSO_TRIED_OFF = ("shard_group", "offload_share", *SEARCHED_IF_THE_RELEASE_HAS)
BATCH_FIELDS = ("tp", "cp", "pp", "micro_batch", "vpp")
STATE_FIELDS = ("fp8_param_gather", "precision_aware_optimizer")
# These fields cannot move unless the one that they are listed under does.
DEPENDENTS = {
    "vpp": ("pp_schedule",),
    "recompute": ("recompute_share", "recompute_modules", "stage_recompute"),
}
# Megatron refuses to recompute these under FP8's delayed scaling.
DISCARDING_MODULES = {"moe_act", "layernorm"}


def search_axes(
    fields: dict[str, Any], arguments: Arguments, flags: MegatronFlags
) -> tuple[dict[str, Any], list[str]]:
    """Return the lossless choices to search around these fields, and notes on those left out."""
    axes: dict[str, Any] = {}
    for field in ALSO_TRIED_OFF:
        off = getattr(SIMPLEST, field)
        if fields.get(field, off) != off:
            axes[field] = [off, fields[field]]
    axes |= dict.fromkeys(SEARCHED, "auto")
    for field, flag in SEARCHED_IF_THE_RELEASE_HAS.items():
        if flags.exists(flag):
            axes[field] = "auto"
    if fields["zero"] == 0:  # Unlike FSDP, this keeps the checkpoint's format.
        axes["zero"] = [0, 1]
    if "balanced_muon" in fields and flags.exists(MUON_LAYOUT):
        # Both layouts load the same checkpoints. Null is Megatron's own, which yields to zero=0.
        axes["balanced_muon"] = None if fields["balanced_muon"] else [False, True]

    notes = []
    for pinned, reason in _pinned_fields(fields, arguments, flags):
        names = [name for name in pinned if axes.pop(name, None)]
        for dependent in (other for name in names for other in DEPENDENTS.get(name, ())):
            axes.pop(dependent, None)
        if names:
            notes.append(f"Not searched, since {reason}: {', '.join(names)}.")
    return axes, notes


def _pinned_fields(
    fields: dict[str, Any], arguments: Arguments, flags: MegatronFlags
) -> Iterator[tuple[tuple[str, ...], str]]:
    if flags.has("rampup-batch-size") or flags.has("step-batch-size-schedule"):
        yield BATCH_FIELDS, "every batch of the schedule would have to suit them"
    if arguments.get("ckpt_format") == "torch" and flags.has("load"):
        layout = ("tp", "pp", "vpp", "stage_layers", "ep", "expert_tp", "zero")
        yield layout, "--ckpt-format torch loads in one layout only"
    if flags.has("load"):
        could_be_on = STATE_FIELDS if arguments["fp8"] else ("precision_aware_optimizer",)
        off = tuple(field for field in could_be_on if not fields[field])
        yield off, "the checkpoint of --load has its state in another form"
    dtypes = {arguments[name] for name in (*MOMENT_DTYPES, "main_params_dtype")}
    if fields["precision_aware_optimizer"] and dtypes != {"fp32"}:
        yield ("precision_aware_optimizer",), "the dtypes of the optimizer's state need it"
    if flags.has(OLDER_PATTERN):
        reason = f"a release that needs --{OLDER_PATTERN} cannot be told its stages"
        yield ("pp", "vpp", "stage_layers"), reason
    if arguments["use_torch_fsdp2"]:
        yield ("ep",), "--use-torch-fsdp2 has no expert parallelism"
    if arguments["deterministic_mode"]:
        yield ("fused_loss", "tp_overlap"), "--deterministic-mode forbids them"
    if arguments["moe_expert_capacity_factor"]:
        yield ("tp", "cp", "micro_batch"), "they decide which tokens the experts drop"
    if arguments["transformer_impl"] == "local":
        needing_it = ("cuda_graphs", "moe_overlap", "precision_aware_optimizer")
        yield needing_it, "they need Transformer Engine's layers"

    removable = {field: list(names) for field, names in FOLLOWERS.items()}
    for group in GROUPS:
        for field in (*group.tied_to, *group.reads):
            removable.setdefault(field, []).extend(map(flag_of, group.usual))
    fixed = [field for field, names in removable.items() if any(map(flags.is_fixed, names))]
    if flags.is_fixed(CONNECTIONS) and flags.variable(CONNECTIONS) != "1":
        fixed += ["tp", "cp"]
    yield tuple(fixed), "no added flag can undo what the script sets for them"


def forbidden_choices(
    fields: dict[str, Any], arguments: Arguments, flags: MegatronFlags
) -> tuple[dict[str, Any], list[str]]:
    """Return the profile's keys that rule out what Megatron refuses beside the command's flags.

    With them come notes that say why. What the command itself has is never ruled out.
    """
    choices: dict[str, Any] = {}
    needs: dict[str, Any] = {}
    notes = []
    if arguments["fp8"] and arguments["fp8_recipe"] == "delayed":
        left_out = []
        if DISCARDING_MODULES.isdisjoint(recomputed_modules(fields.get("recompute_modules"))):
            others = tuple(name for name in RECOMPUTE_MODULES if name not in DISCARDING_MODULES)
            choices["recompute_modules"] = list(combinations_of(others))
            left_out.append("recomputing moe_act or layernorm")
        if arguments["num_experts"] and not (
            fields["moe_overlap"] and fields["recompute"] != "none"
        ):
            needs["recompute"] = {"moe_overlap": [False]}
            left_out.append("moe_overlap beside recompute")
        if arguments["num_experts"] and left_out:
            notes.append(f"Not searched under --fp8-recipe delayed: {', and '.join(left_out)}.")
    pads_to_capacity = arguments["moe_pad_expert_input_to_capacity"]
    if pads_to_capacity and fields.get("moe_dispatcher") != "deepep":
        choices["moe_dispatcher"] = [name for name in get_args(Dispatcher) if name != "deepep"]
        notes.append("Not searched, since it cannot pad to the capacity: moe_dispatcher=deepep.")
    kernels = [*_kernels(arguments, flags), fields["attention_kernel"]]
    choices["attention_kernel"] = list(dict.fromkeys(kernels))
    if not flags.exists(MUON_LAYOUT):
        choices["balanced_muon"] = [False]
    keys = {"choices": choices, "needs": needs}
    return {key: value for key, value in keys.items() if value}, notes


def _kernels(arguments: Arguments, flags: MegatronFlags) -> tuple[str, ...]:
    """Return the attention kernels that the command can be told."""
    if flags.has("batch-invariant-mode"):
        return ("flash3", "flash4")
    if arguments["transformer_impl"] == "local":  # The others are Transformer Engine's.
        return ("flash", "math")
    if not flags.is_in_model_config(VERSION):
        return ("flash", "cudnn", "math")
    return ("flash", *ARGUMENTS_BY_KERNEL)
