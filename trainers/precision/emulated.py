"""A quantised matmul on any device: the operands as the format holds them, multiplied and summed in fp32."""

import torch
from torch import Tensor

from .casts import restored
from .schemes import SCHEMES, Product

# One operator, as a native kernel is, so that recompute, the compiler and the memory count see only its result.
# Not through `custom_op`, whose checks take as long as a small expert's matmul.
NAME = "autotune::emulated_matmul"
torch.library.define(NAME, "(Tensor a_MK, Tensor b_NK, str format_name, str product) -> Tensor")


def _emulated(a_MK: Tensor, b_NK: Tensor, format_name: str, product: Product) -> Tensor:
    scheme = SCHEMES[format_name]
    a, b = map(
        restored, scheme.operands(a_MK, b_NK, product, whole_rows=False), scheme.casts(product)
    )
    out_MN, shape = torch.mm(a, b.T), (a_MK.shape[0], b_NK.shape[0])
    return (out_MN if out_MN.shape == shape else out_MN[: shape[0], : shape[1]].contiguous()).to(
        a_MK.dtype
    )


torch.library.impl(NAME, "default", _emulated)
torch.library.register_fake(
    NAME, lambda a_MK, b_NK, *_: a_MK.new_empty(a_MK.shape[0], b_NK.shape[0])
)
EMULATED_MATMUL = torch.ops.autotune.emulated_matmul.default


def emulated_matmul(format_name: str, a_MK: Tensor, b_NK: Tensor, product: Product) -> Tensor:
    out_MN: Tensor = EMULATED_MATMUL(a_MK, b_NK, format_name, product)
    return out_MN
