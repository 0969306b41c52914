"""A later release reads a Trainer's attention kernel and its ZeRO++ into recipe fields.

Before it, any fused attention was `flash`, and quantisation was ignored. A sweep that was stored
then goes on with that reading.
"""

from dataclasses import replace

from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.request import Request
from autotune.storage.manifest import Manifest

NAMED_FIELDS = ("attention_kernel", "collective_dtype")


def with_stored_trainer_readings(request: Request, stored: Manifest) -> Request:
    """Return the request without the kernel and the quantisation that its baseline now names."""
    baseline, framework = request.baseline, request.problem.framework
    is_earlier = "collective_dtype" not in (stored.recipe_fields or ())
    if not is_earlier or baseline is None or framework.model_code != "transformers":
        return request
    if baseline.attention_kernel in NAMED_KERNELS:
        baseline = replace(baseline, attention_kernel="flash")
    if not request.trainer.capabilities.edits_command:
        return replace(request, baseline=baseline)

    axes = dict(request.axes)
    if axes["attention_kernel"] == ():  # It was pinned to the command's own.
        axes["attention_kernel"] = (baseline.attention_kernel,)
    if axes["collective_dtype"] == ():
        baseline = replace(baseline, collective_dtype=None)
    usual = {field: value for field, value in framework.usual.items() if field not in NAMED_FIELDS}
    choices = framework.choices | {"attention_kernel": ("flash", "math")}
    problem = replace(request.problem, framework=replace(framework, usual=usual, choices=choices))
    return replace(request, problem=problem, axes=axes, baseline=baseline)
