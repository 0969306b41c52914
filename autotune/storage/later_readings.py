"""A later release reads more of a Megatron or torchtitan baseline into recipe fields.

A sweep that was stored before that goes on with the reading that it began with.
"""

from dataclasses import replace

from autotune.frameworks.megatron.attention import ARGUMENTS_BY_KERNEL, VERSION, with_kernel_kept
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.request import Request
from autotune.storage.manifest import Manifest

KERNEL = "attention_kernel"


def with_stored_readings(request: Request, stored: Manifest) -> Request:
    """Return the request without the kernel and the balancing that its baseline now names."""
    # Kernels got their names in the release that added this field.
    if "balanced_muon" in (stored.recipe_fields or ()):
        return request
    if not request.trainer.capabilities.edits_command:
        # Kept settings show that the kernel was read from Megatron's flags, and was not typed.
        is_read = request.kept and request.kept.made_for.get(KERNEL) in NAMED_KERNELS
        return _with_unnamed_kernel(request, stored) if is_read else request
    if request.problem.framework.target not in ("megatron", "torchtitan"):
        return request
    return _with_unnamed_balancing(_with_unnamed_kernel(request, stored), stored)


def _with_unnamed_kernel(request: Request, stored: Manifest) -> Request:
    baseline, axes, kept = request.baseline, dict(request.axes), request.kept
    if baseline and baseline.attention_kernel in NAMED_KERNELS:
        kernel, baseline = baseline.attention_kernel, replace(baseline, attention_kernel="flash")
        if kernel in ARGUMENTS_BY_KERNEL:
            kept = with_kernel_kept(kept, kernel)
        if axes[KERNEL] == (kernel,) and stored.identity.get(f"recipe.{KERNEL}") == ["flash"]:
            axes[KERNEL] = ("flash",)
    if kept:  # The version was not even kept.
        arguments = {name: value for name, value in kept.arguments.items() if name != VERSION}
        kept = replace(kept, arguments=arguments) if arguments else None
    return replace(request, baseline=baseline, axes=axes, kept=kept)


def _with_unnamed_balancing(request: Request, stored: Manifest) -> Request:
    """Return a command's request in which no edit names the layout of Muon's matrices."""
    baseline, framework = request.baseline, request.problem.framework
    if baseline is None or baseline.optimizer != "muon" or "balanced_muon" not in framework.usual:
        return request
    baseline, axes = replace(baseline, balanced_muon=False), request.axes | {"balanced_muon": ()}
    if baseline.zero == 1 and "zero" not in stored.identity.get("baseline", {}):
        baseline, axes["zero"] = replace(baseline, zero=0), (0, 1)  # as dist_muon was read
    usual = {field: value for field, value in framework.usual.items() if field != "balanced_muon"}
    problem = replace(request.problem, framework=replace(framework, usual=usual))
    return replace(request, problem=problem, baseline=baseline, axes=axes)
