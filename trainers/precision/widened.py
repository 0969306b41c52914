"""A device without 16-bit matmuls multiplies and sums in fp32 and rounds once, as hardware does.

Torch's own fallback has the same numerics at a tenth of the speed.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune.schema.cluster import Cluster
from autotune.schema.formats import computing_format
from autotune.schema.recipe import Recipe

from ..internals.dispatch import kernels_wrapped

aten = torch.ops.aten
NARROW = (torch.bfloat16, torch.float16)
MATMULS = [
    aten.mm.default,
    aten.mm.out,
    aten.addmm.default,
    aten.addmm.out,
    aten.bmm.default,
    aten.baddbmm.out,
]
CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def widened_if_lacking(recipe: Recipe, cluster: Cluster) -> AbstractContextManager[None]:
    """Return a context that runs 16-bit matmuls in fp32, if the device lacks them."""
    if not cluster.emulates(computing_format(recipe.precision)):
        return nullcontext()
    if cluster.platform == "cpu":
        return kernels_wrapped([*MATMULS, CPU_ATTENTION, CPU_ATTENTION_BACKWARD], "CPU", _in_fp32)
    return kernels_wrapped(MATMULS, "CUDA", _in_fp32)


def _in_fp32(op: Any, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    dtype = args[0].dtype
    if dtype not in NARROW:
        return kernel(*args, **kwargs)
    wide_kernel = partial(kernel, *map(_widened, args))
    out = kwargs.pop("out", None)
    if out is not None:
        wide_out = wide_kernel(**kwargs, out=out.new_empty(0, dtype=torch.float32))
        if out.shape != wide_out.shape:
            out.resize_(wide_out.shape)
        return out.copy_(wide_out)
    result = wide_kernel(**{name: _widened(value) for name, value in kwargs.items()})
    if op is CPU_ATTENTION:
        return result[0].to(dtype), result[1]  # the softmax's sums are fp32 in every format
    if isinstance(result, Tensor):
        return result.to(dtype)
    return tuple(output.to(dtype) for output in result)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in NARROW else value
