"""Run a model on fake weights, although its code depends on values.

Only floating-point tensors are fake. Token ids, masks and a router's choices are small and real,
so code may index with them, count them and loop over them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..internals.dispatch import (
    VALUE_ERRORS,
    FakeTensorMode,
    TorchDispatchMode,
    is_fake,
    tree_leaves,
    tree_map_only,
    unset_fake_temporarily,
)

MOST_RANDOM_ELEMENTS = 2**20
MOST_REAL_ELEMENTS = 2**27


class RealIndices(TorchDispatchMode):
    """In this mode, an operator that needs a fake tensor's values gets random ones."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten._grouped_mm.default:
            return _grouped_product(*args[:3], **kwargs)
        try:
            result = func(*args, **kwargs)
        except VALUE_ERRORS:
            return _on_random_values(func, args, kwargs)
        if not any(map(_is_fake_index, tree_leaves(result))):
            return result
        # A comparison or a maximum over attention's scores is large, and any answer will do.
        is_large = isinstance(args[0], Tensor) and args[0].numel() > MOST_RANDOM_ELEMENTS
        if is_large or torch.Tag.pointwise in func.tags:
            with unset_fake_temporarily():
                return tree_map_only(Tensor, _as_real_zeros, result)
        return _on_random_values(func, args, kwargs)


@contextmanager
def fake_weights(model: nn.Module, dtype: torch.dtype, *, trained: bool) -> Iterator[None]:
    """Give a model that was built on the meta device fake weights on the CPU, for the block."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    @cache
    def fake(tensor: Tensor) -> Tensor:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        with mode:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype if tensor.is_complex() else dtype)
        return empty.requires_grad_(trained and tensor.requires_grad)

    stores: list[dict[str, Any]] = []
    for module in model.modules():
        stores += [module._parameters, module._buffers, vars(module)]
    originals = [
        {
            name: value
            for name, value in store.items()
            if isinstance(value, Tensor) and value.is_meta
        }
        for store in stores
    ]
    for store, original in zip(stores, originals, strict=True):
        store.update({name: fake(tensor) for name, tensor in original.items()})
    try:
        with RealIndices():  # type: ignore[no-untyped-call]
            yield
    finally:
        for store, original in zip(stores, originals, strict=True):
            store.update(original)


def _is_fake_index(value: Any) -> bool:
    return is_fake(value) and not (value.is_floating_point() or value.is_complex())


def _as_real_zeros(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if _is_fake_index(tensor) else tensor


def _on_random_values(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator for real on random numbers. Its floating-point results are fake again."""
    fakes = [leaf for leaf in tree_leaves((args, kwargs)) if is_fake(leaf)]

    def random_like(tensor: Tensor) -> Tensor:
        if not is_fake(tensor):
            return tensor
        if tensor.numel() > MOST_REAL_ELEMENTS:
            raise MemoryError(f"{func} needs the values of {tensor.numel():,} elements")
        return torch.rand(tensor.shape).to(tensor.dtype)

    def fake_like(tensor: Tensor) -> Tensor:
        if not (fakes and tensor.is_floating_point()):
            return tensor
        fake: Tensor = fakes[0].new_empty(tensor.shape, dtype=tensor.dtype)
        return fake

    with unset_fake_temporarily():
        real_args, real_kwargs = tree_map_only(Tensor, random_like, (args, kwargs))
        result = func(*real_args, **real_kwargs)
    return tree_map_only(Tensor, fake_like, result)


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, **_: Any) -> Tensor:
    """Return the result of the experts' matmul, which torch fakes only in BF16."""
    rows, columns = left.shape[-2], right.shape[-1]
    if left.ndim != right.ndim:
        return right.new_empty(rows, columns)
    return right.new_empty(len(left if offs is None else offs), rows, columns)
