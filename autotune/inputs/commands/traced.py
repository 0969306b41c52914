"""Read a Megatron-LM or torchtitan command for `trainer=trace`, which starts none of its ranks."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.stack import Reading, Stack
from autotune.inputs.commands.stacks import logging_call, logging_stack
from autotune.schema.recipe import SIMPLEST
from autotune.schema.recompute_modules import RECOMPUTE_MODULES, combinations_of, recomputed_modules

# A trace follows these fields only at their simplest values. `compile` is left out of every trace.
UNFOLLOWED_FIELDS = {
    "megatron": (
        *("tp_overlap", "cuda_graphs", "moe_dispatcher", "offload", "offload_share"),
        "precision_aware_optimizer",
    ),
    "torchtitan": ("tp_overlap", "cp", "offload"),
}
UNFOLLOWED_MODULE = "moe_act"


def traced_reading(stack: Stack, typed: Mapping[str, Any]) -> Reading:
    """Return the command's reading for a sweep of traces, given the settings that were typed."""
    reading = stack.read()
    devices = typed.get("cluster.devices")
    if reading.devices and isinstance(devices, int) and 0 < devices != reading.devices:
        note = (
            f"The command starts {reading.devices} ranks, and is traced as if it started "
            f"cluster.devices={devices}. Change its launcher before you queue it."
        )
        reading = _on_other_devices(stack, devices).read()
        reading = replace(reading, notes=(*reading.notes, note))
    return _with_followed_axes(reading, typed)


def _on_other_devices(stack: Stack, devices: int) -> Stack:
    """Return the stack of the command that trains, as if torchrun started so many ranks."""
    call = logging_call(stack.command)
    if call is None or call.command.launcher != "torchrun":
        return stack
    draft = Draft(call.command, Path())
    draft.set_launcher_flag("--nnodes", 1)
    draft.set_launcher_flag("--nproc-per-node", devices)
    return logging_stack(draft.command) or stack


def _with_followed_axes(reading: Reading, typed: Mapping[str, Any]) -> Reading:
    """Return the reading with no trial spent unasked on a new setting that cannot be traced."""
    axes, left_out = dict(reading.axes), []
    for field in UNFOLLOWED_FIELDS[reading.framework["extends"]]:
        if field in axes and f"recipe.{field}" not in typed:
            simplest = getattr(SIMPLEST, field)
            axes[field] = list(dict.fromkeys([simplest, reading.baseline.get(field, simplest)]))
            left_out.append(field)
    framework = reading.framework
    own_modules = recomputed_modules(reading.baseline.get("recompute_modules"))
    searches_modules = "recompute_modules" in axes and "recipe.recompute_modules" not in typed
    if searches_modules and UNFOLLOWED_MODULE not in own_modules:
        others = tuple(name for name in RECOMPUTE_MODULES if name != UNFOLLOWED_MODULE)
        choices = {"recompute_modules": list(combinations_of(others))}
        framework = framework | {"choices": choices | framework.get("choices", {})}
    notes = reading.notes
    if left_out:
        notes += (
            f"Not turned on, since a trace cannot follow them: {', '.join(left_out)}. To search "
            f"one with its memory predicted, name it, as in recipe.{left_out[0]}=auto.",
        )
    return replace(reading, axes=axes, framework=framework, notes=notes)
