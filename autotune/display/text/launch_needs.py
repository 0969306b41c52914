"""Say what a fine-tuning tool needs, beyond a recipe's own keys, to run it as it was estimated."""

from collections.abc import Iterator

from autotune.display.text.lines import Line
from autotune.frameworks.transformers.libraries import uses_fsdp
from autotune.frameworks.vocabulary import uses_tool_keys
from autotune.planning.estimate import Estimate


def launch_lines(estimate: Estimate) -> Iterator[Line]:
    """Yield the settings that the estimate assumes, and that its recipe's name does not show."""
    problem = estimate.problem
    # A command's own dtype is read from it, and its profile has no target.
    is_trl_by_name = problem.framework.tool == "trl" and problem.framework.target is not None
    has_16_bit_base = estimate.recipe.precision != "fp32" and not problem.job.fp32_frozen_weights
    if is_trl_by_name and problem.job.adapter in ("lora", "dora") and has_16_bit_base:
        yield "Launch", "set dtype=bfloat16, or TRL loads the frozen weights in fp32"
    if not (uses_tool_keys(problem) and uses_fsdp(problem, estimate.recipe)):
        return
    needs = []
    if problem.cluster.devices == 1:  # The Trainer refuses FSDP outside a process group.
        needs.append("`torchrun` or `accelerate launch --use_fsdp`, even on one device")
    if problem.job.adapter == "qlora":  # Accelerate leaves uint8 weights whole, on the device.
        needs.append("a 16-bit bnb_4bit_quant_storage")
    if needs:
        yield "Launch", f"FSDP needs {', and '.join(needs)}"
