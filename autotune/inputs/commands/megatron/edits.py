"""Change a Megatron command from one recipe to another, and say which changes are worth trying."""

from collections.abc import Iterator
from typing import Any

from autotune.frameworks.megatron.experts import OVERLAP
from autotune.frameworks.megatron.export import (
    WRITTEN_FIELDS,
    connections,
    graph_environment,
    recipe_flags,
)
from autotune.frameworks.megatron.hybrid import MTP_SEPARATOR, OLDER_PATTERN, PATTERN
from autotune.frameworks.megatron.kept import GROUPS, UNEVEN_STAGES, with_kept_flags
from autotune.frameworks.megatron.keys import (
    CONNECTIONS,
    EXPERT_TP,
    FLAGS,
    LAYOUT,
    VIRTUAL_STAGES,
    Arguments,
    Flags,
    flag_of,
)
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.megatron.flags import MegatronFlags
from autotune.schema.errors import BadInput
from autotune.schema.kept import KeptSettings
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST, Recipe, as_typed

# Another optimizer would need hyperparameters of its own.
EDITABLE = frozenset(WRITTEN_FIELDS) - {"optimizer"}
LAYERS_PER_CHUNK = "num-layers-per-virtual-pipeline-stage"
CHUNK_FLAGS = (LAYERS_PER_CHUNK, VIRTUAL_STAGES, LAYOUT)
RECOMPUTE_FLAGS = (
    *("recompute-activations", "recompute-granularity", "recompute-method"),
    *("recompute-num-layers", "recompute-modules"),
)
FOLLOWERS = {
    "tp": (FLAGS["sequence_parallel"], FLAGS["tp_overlap"]),
    "pp": CHUNK_FLAGS,
    "vpp": CHUNK_FLAGS,
    "sequence_parallel": (FLAGS["sequence_parallel"], FLAGS["tp_overlap"]),
    "tp_overlap": (FLAGS["tp_overlap"],),
    "offload": ("optimizer-cpu-offload", "cpu-offloading-num-layers"),
    "zero": ("use-custom-fsdp",),
    "recompute": RECOMPUTE_FLAGS,
    "recompute_modules": RECOMPUTE_FLAGS,
    "fused_loss": (FLAGS["fused_loss"],),
    "moe_overlap": (OVERLAP,),
    "fp8_param_gather": ("fp8-param-gather",),
}
"""The flags that a change of each field may remove, also where the export has another spelling."""

SEARCHED = (
    *("tp", "cp", "pp", "micro_batch", "vpp", "pp_schedule", "ep", "sequence_parallel"),
    *("tp_overlap", "offload", "recompute", "recompute_share", "fused_loss"),
)
# Each of these rules out other choices. So where a command has one, it is also tried without.
ALSO_TRIED_OFF = (
    *("shard_group", "expert_tp", "moe_dispatcher", "recompute_modules"),
    *("fp8_param_gather", "moe_overlap", "cuda_graphs"),
)
OVERLAP_FLAGS = ("overlap-grad-reduce", "overlap-param-gather")
BATCH_FIELDS = ("tp", "cp", "pp", "micro_batch", "vpp")
# These fields cannot move unless the one that they are listed under does.
DEPENDENTS = {"vpp": ("pp_schedule",), "recompute": ("recompute_share", "recompute_modules")}


def search_axes(
    fields: dict[str, Any], arguments: Arguments, flags: MegatronFlags
) -> tuple[dict[str, Any], list[str]]:
    """Return the lossless choices to search around these fields, and notes on those left out."""
    axes: dict[str, Any] = dict.fromkeys(SEARCHED, "auto")
    if fields["zero"] == 0:  # Unlike FSDP, this keeps the checkpoint's format.
        axes["zero"] = [0, 1]
    for field in ALSO_TRIED_OFF:
        off = getattr(SIMPLEST, field)
        if fields.get(field, off) != off:
            axes[field] = [off, fields[field]]
    notes = []
    for pinned, reason in _pinned_fields(arguments, flags):
        names = [name for name in pinned if axes.pop(name, None)]
        for dependent in (other for name in names for other in DEPENDENTS.get(name, ())):
            axes.pop(dependent, None)
        if names:
            notes.append(f"Not searched, since {reason}: {', '.join(names)}.")
    return axes, notes


def _pinned_fields(
    arguments: Arguments, flags: MegatronFlags
) -> Iterator[tuple[tuple[str, ...], str]]:
    if flags.has("rampup-batch-size") or flags.has("step-batch-size-schedule"):
        yield BATCH_FIELDS, "every batch of the schedule would have to suit them"
    if arguments.get("ckpt_format") == "torch" and flags.has("load"):
        yield ("tp", "pp", "vpp", "ep", "zero"), "--ckpt-format torch loads in one layout only"
    if flags.has(OLDER_PATTERN):
        yield ("pp", "vpp"), f"a release that needs --{OLDER_PATTERN} cannot be told its stages"
    if arguments["use_torch_fsdp2"]:
        yield ("ep",), "--use-torch-fsdp2 has no expert parallelism"
    if arguments["deterministic_mode"]:
        yield ("fused_loss", "tp_overlap"), "--deterministic-mode forbids them"
    if arguments["moe_expert_capacity_factor"]:
        yield ("tp", "cp", "micro_batch"), "they decide which tokens the experts drop"

    removable = {field: list(names) for field, names in FOLLOWERS.items()}
    for group in GROUPS:
        for field in (*group.tied_to, *group.reads):
            removable.setdefault(field, []).extend(map(flag_of, group.usual))
    fixed = [field for field, names in removable.items() if any(map(flags.is_fixed, names))]
    if flags.is_fixed(CONNECTIONS) and flags.variable(CONNECTIONS) != "1":
        fixed += ["tp", "cp"]
    yield tuple(fixed), "no added flag can undo what the script sets for them"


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
    if PATTERN in values:
        # The user's own blocks for multi-token prediction stay as they are.
        flag = OLDER_PATTERN if flags.has(OLDER_PATTERN) else PATTERN
        main = str(values.pop(PATTERN)).partition(MTP_SEPARATOR)[0]
        _, separator, depths = str(flags.value_of(flag)).partition(MTP_SEPARATOR)
        values[flag] = main + separator + depths
    prefers_layers = flags.has(LAYERS_PER_CHUNK) or not flags.exists(VIRTUAL_STAGES)
    is_even = not any(values.get(flag_of(name)) for name in UNEVEN_STAGES.usual)
    if values.get(VIRTUAL_STAGES) and prefers_layers and is_even:
        del values[VIRTUAL_STAGES]
        values[LAYERS_PER_CHUNK] = problem.model.layers // (recipe.pp * recipe.vpp)
    return values


def _edit_connections(
    draft: Draft, flags: MegatronFlags, old: str, new: str, recipe: Recipe
) -> None:
    now_needs_one = new == "1" and old != "1"
    refuses_one = recipe.zero >= 2 and flags.variable(CONNECTIONS) == "1"  # as FSDP does
    if now_needs_one or refuses_one:
        flags.change_variable(draft, CONNECTIONS, new)
