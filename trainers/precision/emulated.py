"""An emulated matmul runs a narrow format on any device.

It rounds the operands as the format would, and then multiplies and sums in fp32.
"""

import torch
from torch import Tensor

from .casts import restored
from .schemes import SCHEMES, Product

# It is one operator, as a native kernel is, so that recompute, the compiler and the memory count
# see only its result. The checks of `custom_op` would take as long as a small expert's matmul.
NAME = "autotune::emulated_matmul"
torch.library.define(NAME, "(Tensor a_MK, Tensor b_NK, str format_name, str product) -> Tensor")


def _emulated(a_MK: Tensor, b_NK: Tensor, format_name: str, product: Product) -> Tensor:
    scheme = SCHEMES[format_name]
    casts = scheme.casts(product)
    a, b = map(restored, scheme.operands(a_MK, b_NK, product, whole_rows=False), casts)
    out_MN = torch.mm(a, b.T)
    rows, columns = a_MK.shape[0], b_NK.shape[0]
    if out_MN.shape == (rows, columns):
        return out_MN.to(a_MK.dtype)
    return out_MN[:rows, :columns].contiguous().to(a_MK.dtype)  # without the padding


torch.library.impl(NAME, "default", _emulated)
torch.library.register_fake(
    NAME, lambda a_MK, b_NK, *_: a_MK.new_empty(a_MK.shape[0], b_NK.shape[0])
)
EMULATED_MATMUL = torch.ops.autotune.emulated_matmul.default


def emulated_matmul(format_name: str, a_MK: Tensor, b_NK: Tensor, product: Product) -> Tensor:
    """Return a_MK @ b_NK.T with the format's casts for this one of a layer's products."""
    out_MN: Tensor = EMULATED_MATMUL(a_MK, b_NK, format_name, product)
    return out_MN
