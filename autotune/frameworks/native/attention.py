"""The built-in trainer reaches each attention kernel through torch, which adds its own limits."""

from collections.abc import Iterator

from autotune.rules.fields.attention import attention_calls, has_window, head_sizes_needed
from autotune.schema.attention_kernels import BLACKWELL, HOPPER, generation_of
from autotune.schema.cluster import Cluster
from autotune.schema.problem import Problem

# Torch's FlashAttention-2 has no backward for heads of 193 to 224 on these (`sdp_utils.cpp`).
SMALL_SHARED_MEMORY = (8.6, 8.9, 12.0, 12.1)


def why_trainer_lacks(problem: Problem, kernel: str) -> str | None:
    """Return why the trainer cannot run a named kernel that suits the model, if it cannot."""
    return next(_refusals(problem, kernel), None)


def _refusals(problem: Problem, kernel: str) -> Iterator[str]:
    job = problem.job
    if kernel == "flex":
        if job.padded:
            yield "flex is compiled for one shape, and job.lengths needs job.packing=true for that"
        return
    if problem.model.attention_sinks:
        yield f"torch's {kernel} has no attention sinks, which the model has"
    if kernel == "cudnn":
        if job.lengths:
            yield "torch builds a cudnn kernel for each length, and job.lengths has many"
        return
    for device in problem.cluster.kinds:
        for call in attention_calls(problem.model):
            head_dim = max(call.qk_head_dim, call.v_head_dim)
            yield from _refusals_of_flash(problem, kernel, device, head_dim)


def _refusals_of_flash(
    problem: Problem, kernel: str, device: Cluster, head_dim: int
) -> Iterator[str]:
    if kernel == "flash4" and generation_of(device) not in (HOPPER, BLACKWELL):
        yield f"torch runs flash4 at compute capability 9 and 10, which {device.device} has not"
    if head_sizes_needed(kernel, device, head_dim, head_dim):
        yield (
            f"torch's {kernel} needs values as wide as the queries, "
            f"and on {device.device} it has no kernel for heads of {head_dim}"
        )
    if 192 < head_dim <= 224 and device.compute_capability in SMALL_SHARED_MEMORY:
        yield f"on {device.device}, torch's {kernel} has no backward pass for heads of {head_dim}"
    if has_window(problem) and (device.platform == "rocm" or head_dim % 8):
        yield f"torch's {kernel} takes a sliding window only on CUDA, with heads of a multiple of 8"
