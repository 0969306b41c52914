"""Change a Megatron command from one recipe to another."""

from autotune.frameworks.megatron.attention import BACKEND, engine_variables
from autotune.frameworks.megatron.experts import OVERLAP, dispatcher_environment
from autotune.frameworks.megatron.export import (
    WRITTEN_FIELDS,
    connections,
    graph_environment,
    recipe_flags,
)
from autotune.frameworks.megatron.kept import with_kept_flags
from autotune.frameworks.megatron.keys import (
    CONNECTIONS,
    EXPERT_TP,
    FLAGS,
    MUON_LAYOUT,
    Flags,
    flag_of,
)
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.megatron.flags import MegatronFlags
from autotune.inputs.commands.megatron.stages import CHUNK_FLAGS, with_own_stage_flags
from autotune.schema.errors import BadInput
from autotune.schema.kept import KeptSettings
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe, as_typed

# Another optimizer would need hyperparameters of its own, and the launcher places the ranks.
EDITABLE = frozenset(WRITTEN_FIELDS) - {"optimizer", "stage_devices"}
GRAPH_MODULES = "cuda-graph-modules"
ROUTER_PADDING = ("moe-router-padding-for-fp8", "moe-router-padding-for-quantization")
RECOMPUTE_FLAGS = (
    *("recompute-activations", "recompute-granularity", "recompute-method"),
    *("recompute-num-layers", "recompute-modules"),
)
FOLLOWERS = {
    "tp": (FLAGS["sequence_parallel"], FLAGS["tp_overlap"]),
    "pp": CHUNK_FLAGS,
    "vpp": CHUNK_FLAGS,
    "stage_layers": CHUNK_FLAGS,
    "sequence_parallel": (FLAGS["sequence_parallel"], FLAGS["tp_overlap"]),
    "tp_overlap": (FLAGS["tp_overlap"],),
    "offload": ("optimizer-cpu-offload", "cpu-offloading-num-layers"),
    "zero": ("use-custom-fsdp",),
    "recompute": RECOMPUTE_FLAGS,
    "recompute_modules": RECOMPUTE_FLAGS,
    "fused_loss": (FLAGS["fused_loss"],),
    "moe_overlap": (OVERLAP,),
    "precision_aware_optimizer": ("use-precision-aware-optimizer",),
    "fp8_param_gather": ("fp8-param-gather",),
}
"""The flags that a change of each field may remove, also where the export has another spelling."""

OVERLAP_FLAGS = ("overlap-grad-reduce", "overlap-param-gather")


def edit_flags(
    draft: Draft,
    flags: MegatronFlags,
    kept: KeptSettings | None,
    problem: Problem,
    baseline: Recipe,
    recipe: Recipe,
) -> None:
    """Change the flags of the fields that differ, and those that must follow."""
    changes = recipe.changes_from(baseline)
    if others := [field for field in changes if field not in EDITABLE and "." not in field]:
        raise BadInput(
            f"Megatron's flags cannot be edited for recipe.{others[0]}="
            f"{as_typed(changes[others[0]])}. Leave it as the command has it."
        )
    old = _flags_of(baseline, problem, kept, flags)
    new = _flags_of(recipe, problem, kept, flags)
    to_settle = [flag for flag in new | old if (old.get(flag) or None) != (new.get(flag) or None)]
    to_settle += [flag for field in changes for flag in FOLLOWERS.get(field, ())]
    if baseline.zero >= 2 > recipe.zero:  # FSDP overlaps with or without them.
        to_settle += OVERLAP_FLAGS
    if "zero" in changes and flags.value_of("optimizer") == "dist_muon":  # It implies zero=1.
        to_settle.append("optimizer")
    if "attention_kernel" in changes and flags.is_fixed(BACKEND):  # A flag can only be overruled.
        new.setdefault(flag_of(BACKEND), "auto")
    if recipe.balanced_muon and flags.is_fixed(MUON_LAYOUT):
        new[MUON_LAYOUT] = "padded"
    # Unless they are stated, these two follow from other flags.
    if "tp" in changes and EXPERT_TP in new and new[EXPERT_TP] != recipe.tp:
        to_settle.append(EXPERT_TP)
    states_batch = flags.has("global-batch-size") or flags.has("step-batch-size-schedule")
    if not states_batch and problem.accumulation_steps(recipe) != 1:
        flags.change(draft, "global-batch-size", problem.job.global_batch)

    for flag in dict.fromkeys(to_settle):
        is_implied = flag == EXPERT_TP and new[flag] == recipe.tp and not flags.has(flag)
        if not is_implied:
            flags.change(draft, flag, new.get(flag))
    _edit_connections(draft, flags, connections(baseline, old), connections(recipe, new), recipe)
    if recipe.moe_dispatcher != baseline.moe_dispatcher or recipe.ep != baseline.ep:
        for name, value in dispatcher_environment(problem.cluster, recipe, new).items():
            # A command that has HybridEP already may leave these to the library's defaults.
            if recipe.moe_dispatcher != baseline.moe_dispatcher or flags.variable(name):
                flags.change_variable(draft, name, value)
    if "attention_kernel" in changes:
        for name, value in engine_variables(new).items():
            if flags.variable(name) not in (None, value):
                flags.change_variable(draft, name, value)
    if recipe.cuda_graphs and not baseline.cuda_graphs:
        for name, value in graph_environment(new).items():
            flags.change_variable(draft, name, value)


def _flags_of(
    recipe: Recipe, problem: Problem, kept: KeptSettings | None, flags: MegatronFlags
) -> Flags:
    """Return an export's flags in the spelling of the user's release, and without its extras."""
    values = with_kept_flags(recipe_flags(problem, recipe), kept, recipe)
    if flags.has("overlap-grad-reduce") and not flags.has("overlap-param-gather"):
        values.pop("overlap-param-gather", None)
    if not problem.framework.usual.get("balanced_muon"):  # The release has no such flag.
        values.pop(MUON_LAYOUT, None)
    # Megatron refuses to capture the part of its all-to-all that then waits for the host.
    waits_for_host = any(map(flags.has, ("moe-expert-capacity-factor", *ROUTER_PADDING)))
    modules = values.get(GRAPH_MODULES)
    if waits_for_host and recipe.moe_dispatcher == "alltoall" and isinstance(modules, list):
        values[GRAPH_MODULES] = [name for name in modules if name != "moe_preprocess"]
    return with_own_stage_flags(values, problem, recipe, flags)


def _edit_connections(
    draft: Draft, flags: MegatronFlags, old: str, new: str, recipe: Recipe
) -> None:
    now_needs_one = new == "1" and old != "1"
    refuses_one = recipe.zero >= 2 and flags.variable(CONNECTIONS) == "1"  # as FSDP does
    # One connection would put the experts' traffic in line behind the compute.
    undoes_overlap = recipe.moe_overlap and old != new and flags.variable(CONNECTIONS) == "1"
    if now_needs_one or refuses_one or (undoes_overlap and not flags.is_fixed(CONNECTIONS)):
        flags.change_variable(draft, CONNECTIONS, new)
