"""Say what a fine-tuning tool needs, beyond a recipe's own keys, to run it as it was estimated."""

from collections.abc import Iterator

from autotune.display.text.lines import Line, under_heading
from autotune.frameworks.transformers.libraries import uses_fsdp
from autotune.frameworks.vocabulary import uses_tool_keys
from autotune.planning.estimate import Estimate


def launch_lines(estimate: Estimate) -> list[Line]:
    """Return the settings that the estimate assumes, and that its recipe's name does not show."""
    return under_heading("Launch", [*_dtype_needs(estimate), *_fsdp_needs(estimate)])


def _dtype_needs(estimate: Estimate) -> Iterator[str]:
    framework, job = estimate.problem.framework, estimate.problem.job
    # A command's own dtype is read from it, and its profile has no target.
    is_trl_by_name = framework.tool == "trl" and framework.target is not None
    has_16_bit_base = estimate.recipe.precision != "fp32" and not job.fp32_frozen_weights
    if is_trl_by_name and job.adapter in ("lora", "dora") and has_16_bit_base:
        yield "set dtype=bfloat16, or TRL loads the frozen weights in fp32"


def _fsdp_needs(estimate: Estimate) -> Iterator[str]:
    problem = estimate.problem
    if not (uses_tool_keys(problem) and uses_fsdp(problem, estimate.recipe)):
        return
    needs = []
    if problem.cluster.devices == 1:  # The Trainer refuses FSDP outside a process group.
        needs.append("`torchrun` or `accelerate launch --use_fsdp`, even on one device")
    if problem.job.adapter == "qlora":  # Accelerate leaves uint8 weights whole, on the device.
        needs.append("a 16-bit bnb_4bit_quant_storage")
    if needs:
        yield f"FSDP needs {', and '.join(needs)}"
