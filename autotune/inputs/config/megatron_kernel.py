"""Settle the attention kernel of a Megatron baseline, which is read before its cluster is known."""

from dataclasses import replace
from typing import Any, NamedTuple

from autotune.frameworks.legality import legal_values
from autotune.frameworks.megatron.attention import ARGUMENTS_BY_KERNEL, BACKEND, with_kernel_kept
from autotune.frameworks.megatron.keys import TARGET_NAME
from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.compose import Composed
from autotune.schema.kept import KeptSettings
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST

FIELD = "attention_kernel"


class Settled(NamedTuple):
    """These are the parts of a config that the kernel bears on."""

    composed: Composed
    baseline: dict[str, Any]
    kept: KeptSettings | None
    notes: list[str]


def settle_megatron_kernel(
    composed: Composed, baseline: dict[str, Any], kept: KeptSettings | None, problem: Problem
) -> Settled:
    """Return the config, with flags that no legal kernel stands for as kept settings.

    On an AMD GPU, for example, --attention-backend fused runs, but is not cuDNN.
    """
    is_megatron = problem.framework.target == TARGET_NAME
    is_read = is_megatron or (kept is not None and kept.target == TARGET_NAME)
    if not is_read or f"baseline.{FIELD}" in composed.typed:
        return Settled(composed, baseline, kept, [])
    legal = legal_values(problem, FIELD, SIMPLEST.values)
    kernel, axis, notes = str(baseline.get(FIELD)), composed.config["recipe"].get(FIELD), []
    if kernel in ARGUMENTS_BY_KERNEL and not legal.allows(kernel):
        refusal = legal.refusal(FIELD, kernel).replace("recipe.", "baseline.")
        notes.append(f"Your attention flags stay, and are estimated as flash. {refusal}")
        baseline, kept = baseline | {FIELD: "flash"}, with_kernel_kept(kept, kernel)
        if axis == kernel and f"recipe.{FIELD}" not in composed.typed:
            composed = _with_axis(composed, "flash")
    elif kernel in ARGUMENTS_BY_KERNEL and is_megatron and kept is not None and axis is None:
        composed = _with_axis(composed, kernel)  # The flags go with every recipe, like kept ones.
    if is_megatron and axis == AUTO and kept and BACKEND in kept.arguments:
        # `auto` leaves out the kernel that Transformer Engine picks, which the kept flag overrules.
        named = [name for name in ARGUMENTS_BY_KERNEL if legal.allows(name)]
        composed = _with_axis(composed, ["flash", *named])
    return Settled(composed, baseline, kept, notes)


def _with_axis(composed: Composed, axis: object) -> Composed:
    section = composed.config["recipe"] | {FIELD: axis}
    return replace(composed, config=composed.config | {"recipe": section})
