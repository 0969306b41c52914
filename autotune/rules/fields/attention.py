"""The rule of which attention kernels a device and a model can run.

The limits are those of flash-attn-4 4.0 and cudnn-frontend 1.35. For FlashAttention-2 and -3 they
are the ones that torch and Transformer Engine 2.22 check before they call them. That a kernel takes
only 16 bits is in the rule of `precision`.
"""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import get_args

from autotune.rules.fields.table import RuleTable
from autotune.rules.legal import Legal
from autotune.schema.attention_kernels import (
    AMPERE,
    BLACKWELL,
    HOPPER,
    NAMED_KERNELS,
    default_kernel,
    default_varies,
    generation_of,
    package_of,
)
from autotune.schema.cluster import Cluster
from autotune.schema.job import STATED_DROPOUT
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import AttentionKernel
from autotune.workload.kernels import DotProductAttention
from autotune.workload.shard import Shard

RULES = RuleTable()

LATENT_HEADS = (192, 128)  # the sizes of MLA's queries and values
SMALLEST_FLEX_HEAD = 16
# Transformer Engine gives FlashAttention-2 heads over 192 only at these compute capabilities.
ENGINE_WIDE_FLASH2 = (8.0, 9.0, 10.0, 12.0)


@RULES.add
def _attention_kernel(problem: Problem) -> Legal:
    return _legal_kernels(problem)


@lru_cache(maxsize=64)
def _legal_kernels(problem: Problem) -> Legal:
    kernels = get_args(AttentionKernel)
    legal = Legal(kernels, searched=tuple(filter(partial(_is_searched, problem), kernels)))
    for kernel in NAMED_KERNELS:
        refusal = why_unsuited(problem, kernel) or why_missing(problem, kernel)
        if refusal:
            legal = legal.without(kernel, refusal)
    return legal


def _is_searched(problem: Problem, kernel: str) -> bool:
    """Return whether `auto` tries the value. It tries only one of a kernel's two names."""
    job, framework = problem.job, problem.framework
    if default_varies(framework):
        # A command's own back end goes only by the name `flash`.
        named = framework.choices.get("attention_kernel", NAMED_KERNELS)
        names_both = "flex" in named and "flash2" in named and not why_unsuited(problem, "flex")
        return kernel != "flash" or not names_both
    # Transformers hands SDPA a mask for padding or a window, which FlashAttention cannot take.
    runs_sdpa = framework.model_code == "transformers" and not job.packing
    if runs_sdpa and (job.padded or has_window(problem)):
        return True
    if torch_may_pick_cudnn(problem):
        return True
    pools = problem.cluster.kinds
    return any(kernel != default_kernel(framework, pool) for pool in pools)


def torch_may_pick_cudnn(problem: Problem) -> bool:
    """Return whether `flash`, which is estimated as FlashAttention-2, may really run cuDNN.

    On Hopper and Blackwell, torch's `scaled_dot_product_attention` tries cuDNN first if that is
    newer than 9.15 (`check_prefer_cudnn_attention`). Torch 2.11 comes with 9.19.
    """
    framework = problem.framework
    if framework.vendor_attention or default_varies(framework):
        return False
    # Packed documents and windows go to FlashAttention's own operator, which takes no sinks.
    if (problem.job.packing or has_window(problem)) and not problem.model.attention_sinks:
        return False
    pools = problem.cluster.kinds
    is_preferred = any(generation_of(pool) in (HOPPER, BLACKWELL) for pool in pools)
    return is_preferred and why_unsuited(problem, "cudnn") is None


@lru_cache(maxsize=64)
def attention_calls(model: Model) -> tuple[DotProductAttention, ...]:
    """Return the kinds of attention that the model's layers call."""
    shard = Shard(tokens=1, seq_len=1)
    calls = []
    for layer in model.stack.layer_counts:
        for block in layer.blocks:
            calls += [
                work for work in block.kernels(shard) if isinstance(work, DotProductAttention)
            ]
    return tuple(dict.fromkeys(calls))


def has_window(problem: Problem) -> bool:
    """Return whether some layer looks back over less than the whole sequence."""
    seq_len = problem.job.seq_len
    calls = attention_calls(problem.model)
    return any(call.causal and (call.window or seq_len) < seq_len for call in calls)


def has_dropout(problem: Problem) -> bool:
    """Return whether attention runs with dropout. The built-in trainer ignores a config.json's."""
    is_left_out = problem.framework.built_in and STATED_DROPOUT not in problem.job.stated
    return problem.model.dropout > 0 and not is_left_out


def why_unsuited(problem: Problem, kernel: str) -> str | None:
    """Return why a named kernel cannot run the model on the cluster, even if it is installed."""
    return next(_refusals(problem, kernel), None)


def why_missing(problem: Problem, kernel: str) -> str | None:
    """Return how to install the kernel's package, if the cluster is known to lack it."""
    package = package_of(kernel, problem.framework)
    for pool in problem.cluster.kinds:
        installed = pool.attention_packages
        if package and installed is not None and package.name not in installed:
            return (
                f"{kernel} needs {package.name}, which is not installed "
                f"(cluster.attention_packages). Install it with {package.how_to_install}"
            )
    return None


def _refusals(problem: Problem, kernel: str) -> Iterator[str]:
    pools = problem.cluster.kinds
    for pool in pools:
        if needed := _device_needed(pool, kernel):
            refusal = f"{kernel} needs {needed}, and the device is {pool.device}"
            if pool.platform == "cuda" and pool.compute_capability is None:
                refusal += ". If it is one, state cluster.compute_capability, such as 9.0"
            yield refusal
    calls = attention_calls(problem.model)
    if not calls:
        yield f"{problem.model.name} has no attention that {kernel} could run"
    for pool in pools:
        for call in calls:
            if sizes := head_sizes_needed(kernel, pool, call.qk_head_dim, call.v_head_dim):
                yield (
                    f"on {pool.device}, {kernel} takes heads of {sizes}, and the model's have "
                    f"{call.qk_head_dim} for queries and {call.v_head_dim} for values"
                )
        yield from _lacking_features(problem, kernel, pool)


def _device_needed(device: Cluster, kernel: str) -> str | None:
    """Return the devices that the kernel needs, unless this is one of them."""
    generation = generation_of(device)
    if kernel == "flash3":
        return None if generation == HOPPER else "a Hopper GPU"
    if kernel == "flash4":
        return None if generation >= HOPPER else "a Hopper or Blackwell GPU"
    if kernel == "cudnn":
        return None if generation >= AMPERE else "an NVIDIA GPU from Ampere on"
    if generation >= AMPERE or device.platform == "rocm":
        return None
    if kernel == "flex" and device.platform == "cpu":
        return "a GPU for its backward pass"
    return "an AMD GPU or an NVIDIA GPU from Ampere on"


def head_sizes_needed(kernel: str, device: Cluster, qk_dim: int, v_dim: int) -> str | None:
    """Return the head sizes that the kernel trains on this device, unless these are among them."""
    generation, largest = generation_of(device), max(qk_dim, v_dim)
    if kernel == "flex":
        is_large_enough = min(qk_dim, v_dim) >= SMALLEST_FLEX_HEAD
        return None if is_large_enough else f"at least {SMALLEST_FLEX_HEAD}"
    if kernel == "flash2":  # its callers pad a head, and values that are narrower
        return None if largest <= 256 else "up to 256"
    if qk_dim % 8 or v_dim % 8:
        return "a multiple of 8"
    if generation == HOPPER:
        return None if largest <= 256 else "up to 256"
    if generation == BLACKWELL:
        has_own_kernel = (qk_dim, v_dim) in (LATENT_HEADS, (256, 256))
        return None if largest <= 128 or has_own_kernel else "up to 128, 256, or MLA's 192 and 128"
    return None if largest <= 128 else "up to 128"


def _lacking_features(problem: Problem, kernel: str, device: Cluster) -> Iterator[str]:
    model, framework = problem.model, problem.framework
    in_engine = framework.layer_library == "transformer_engine"
    largest_head = max(call.qk_head_dim for call in attention_calls(model))
    if has_dropout(problem):
        dropout = f"model.dropout={model.dropout}"
        if kernel in ("flash3", "flash4", "flex"):
            yield f"{kernel} has no dropout, and the model has {dropout}"
        if kernel == "flash2" and largest_head > 192 and device.compute_capability in (8.6, 8.9):
            yield f"on {device.device}, flash2 takes heads over 192 only without {dropout}"
        if kernel == "cudnn" and in_engine and has_window(problem):
            yield f"cudnn takes a sliding window only without {dropout}"
    if kernel == "flash2" and in_engine and device.compute_capability:
        widest = 256 if device.compute_capability in ENGINE_WIDE_FLASH2 else 192
        if largest_head > widest or largest_head % 8:
            yield (
                f"on {device.device}, Transformer Engine gives flash2 heads of a multiple of 8 up "
                f"to {widest}, and the model's have {largest_head}"
            )
    if model.attention_sinks and kernel in ("flash2", "flash3"):
        yield f"{kernel} has no attention sinks, which the model has"
    if model.attention_sinks and kernel == "flash4" and in_engine:
        yield "Transformer Engine gives flash4 no attention sinks, which the model has"
    # Both of these call cuDNN through torch's `scaled_dot_product_attention`.
    is_torchs_cudnn = kernel == "cudnn" and framework.model_code in ("native", "transformers")
    if is_torchs_cudnn and largest_head == 256 and generation_of(device) != HOPPER:
        yield f"on {device.device}, torch's cudnn takes no heads of 256"
    is_blackwell = generation_of(device) == BLACKWELL
    if kernel == "flash4" and is_blackwell and largest_head == 256 and has_window(problem):
        yield f"on {device.device}, flash4 has no sliding window for heads of 256"
