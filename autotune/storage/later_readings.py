"""A later release reads more of a Megatron or torchtitan baseline into recipe fields.

A sweep that was stored before that goes on with the reading that it began with.
"""

from dataclasses import replace

from autotune.frameworks.megatron.attention import ARGUMENTS_BY_KERNEL, VERSION, with_kernel_kept
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.request import Request
from autotune.storage.manifest import Manifest

KERNEL = "attention_kernel"


def with_stored_readings(request: Request, stored: Manifest, *, keeps_settings: bool) -> Request:
    """Return the request without the kernel and the balancing that its baseline now names.

    `keeps_settings` says whether the sweep's release passed on a baseline's other settings.
    """
    # Kernels got their names in the release that added this field.
    if "balanced_muon" in (stored.recipe_fields or ()):
        return request
    if request.trainer.capabilities.edits_command:
        is_read = request.problem.framework.target in ("megatron", "torchtitan")
    else:  # A baseline that was typed has no kept settings, not even empty ones.
        is_read = request.kept is not None
    if not is_read:
        return request
    request = _with_unnamed_kernel(request, stored, keeps_settings)
    return _with_unnamed_balancing(_with_stored_zero(request, stored))


def _with_unnamed_kernel(request: Request, stored: Manifest, keeps_settings: bool) -> Request:
    baseline, axes, kept = request.baseline, dict(request.axes), request.kept
    if baseline and baseline.attention_kernel in NAMED_KERNELS:
        kernel, baseline = baseline.attention_kernel, replace(baseline, attention_kernel="flash")
        if kernel in ARGUMENTS_BY_KERNEL and keeps_settings:
            kept = with_kernel_kept(kept, kernel)
        if axes[KERNEL] == (kernel,):  # It follows the baseline.
            axes[KERNEL] = ("flash",) if f"recipe.{KERNEL}" in stored.identity else ()
    if kept:  # The version was not even kept.
        arguments = {name: value for name, value in kept.arguments.items() if name != VERSION}
        kept = replace(kept, arguments=arguments)
    return replace(request, baseline=baseline, axes=axes, kept=kept)


def _with_stored_zero(request: Request, stored: Manifest) -> Request:
    """Return the request with Muon's layer-wise optimizer as zero=0, if the sweep took it so."""
    baseline, axes, kept = request.baseline, dict(request.axes), request.kept
    if baseline is None or kept is None or "balanced_muon" not in kept.made_for:
        return request
    if "zero" in stored.identity.get("baseline", {}):
        return request
    if axes["zero"] == (1,) and stored.identity.get("recipe.zero") in ([0], [0, 1]):
        axes["zero"] = tuple(stored.identity["recipe.zero"])  # It followed the baseline.
    kept = replace(kept, made_for=kept.made_for | {"zero": 0})
    return replace(request, baseline=replace(baseline, zero=0), axes=axes, kept=kept)


def _with_unnamed_balancing(request: Request) -> Request:
    """Return a command's request in which no edit names the layout of Muon's matrices."""
    baseline, framework = request.baseline, request.problem.framework
    if not request.trainer.capabilities.edits_command:
        return request  # There it is a later field like any other.
    if baseline is None or baseline.optimizer != "muon" or "balanced_muon" not in framework.usual:
        return request
    baseline, axes = replace(baseline, balanced_muon=False), request.axes | {"balanced_muon": ()}
    usual = {field: value for field, value in framework.usual.items() if field != "balanced_muon"}
    problem = replace(request.problem, framework=replace(framework, usual=usual))
    return replace(request, problem=problem, baseline=baseline, axes=axes)
