"""A quantised matmul on any device: the operands as the format holds them, multiplied and summed in fp32."""

from typing import cast

import torch
from torch import Tensor

from .casts import restored
from .schemes import SCHEMES, Product


# One operator, as a native kernel is, so that recompute, the compiler and the memory count see only its result.
@torch.library.custom_op("autotune::emulated_matmul", mutates_args=())
def _emulated(a_MK: Tensor, b_NK: Tensor, format_name: str, product: str) -> Tensor:
    scheme, kind = SCHEMES[format_name], cast(Product, product)
    a, b = map(restored, scheme.operands(a_MK, b_NK, kind), scheme.casts(kind))
    return (a[: len(a_MK)] @ b[: len(b_NK)].T).to(a_MK.dtype)


@_emulated.register_fake
def _(a_MK: Tensor, b_NK: Tensor, format_name: str, product: str) -> Tensor:
    return a_MK.new_empty(a_MK.shape[0], b_NK.shape[0])


EMULATED_MATMUL = torch.ops.autotune.emulated_matmul.default


def emulated_matmul(format_name: str, a_MK: Tensor, b_NK: Tensor, product: Product) -> Tensor:
    out_MN: Tensor = EMULATED_MATMUL(a_MK, b_NK, format_name, product)
    return out_MN
