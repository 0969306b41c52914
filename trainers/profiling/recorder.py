"""Record what each block saves, holds at its peak and computes, as its operators run."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from autotune.workload.measured import AttentionCall

from ..internals.dispatch import tree_leaves
from ..memory import Cause, StorageWatcher
from .layers import REST

_SERIAL_NUMBERS = count()


@dataclass
class Reading:
    """What one block did in one call. The counts of work are those of the forward pass."""

    saved_bytes: int = 0
    peak_bytes: int = 0
    """The most that the whole layer held while this block ran, forward or backward."""
    weight_flops: int = 0
    mixing_flops: int = 0
    moved_bytes: int = 0
    operators: int = 0
    attention: Counter[tuple[AttentionCall, int]] = field(default_factory=Counter)
    """The queries of each kind of fused attention, by its shape and its keys."""


class Section:
    """The readings of one layer, or of all that lies outside the layers."""

    def __init__(self) -> None:
        self.readings: dict[str, Reading] = defaultdict(Reading)
        self.block = REST
        self.in_backward = False
        self.live_bytes = 0
        self.cast_parameters = 0
        self.saved_storages: set[int] = set()

    @property
    def reading(self) -> Reading:
        """The reading of the block that is running."""
        return self.readings[self.block]


class Recorder(StorageWatcher):
    """A recorder counts activations only. Weights and their casts are the prior's to count."""

    def __init__(self, weights: Iterable[Tensor], vocab: int) -> None:
        super().__init__()
        self.outside = self.section = Section()
        self.logits = Section()
        self._weights = {storage_key(weight) for weight in weights}
        self._vocab = vocab
        self._makers: dict[int, Section] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record what runs in the block."""
        attention = mock.patch.object(
            torch.nn.functional, "scaled_dot_product_attention", self._attention
        )
        saving = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
        with attention, saving, self.watching():
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:  # Most calls ask this of a fake tensor.
            return args[0].device
        return super().__torch_dispatch__(func, types, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run one operator, and note its work and the storages that it makes."""
        result = func(*args, **kwargs)
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        if not outputs or func.is_view:
            return result
        read = {storage_key(tensor) for tensor in inputs}
        new = [tensor for tensor in outputs if storage_key(tensor) not in read]
        if read and read <= self._weights:
            self._weights.update(map(storage_key, new))
            if func is torch.ops.aten._to_copy.default and result.dtype == torch.bfloat16:
                self.section.cast_parameters += result.numel()
            return result
        for tensor in new:
            are_logits = self.section is self.outside and self._is_logits(tensor)
            self._makers[storage_key(tensor)] = self.logits if are_logits else self.section
        if not self.section.in_backward and (new or func._schema.is_mutable):
            self._count_work(func, args, kwargs, result)
        return result

    def changed(self, key: int, growth_bytes: int, cause: Cause) -> None:
        """Follow the bytes that each section has made."""
        if section := self._makers.get(key):
            section.live_bytes += growth_bytes
            section.reading.peak_bytes = max(section.reading.peak_bytes, section.live_bytes)
        if cause == "freed":
            self._makers.pop(key, None)
            self._weights.discard(key)

    def _is_logits(self, tensor: Tensor) -> bool:
        return tensor.ndim > 1 and tensor.shape[-1] == self._vocab

    def _count_work(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        reading, inputs = self.section.reading, _tensors((args, kwargs))
        activations = [tensor for tensor in inputs if storage_key(tensor) not in self._weights]
        reading.operators += 1
        if func is torch.ops.aten._grouped_mm.default:
            reading.weight_flops += 2 * result.numel() * args[0].shape[-1]
        elif func.overloadpacket in flop_registry:
            flops = flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
            if len(activations) < len(inputs):
                reading.weight_flops += flops
            else:
                reading.mixing_flops += flops
        elif not func.overloadpacket.__name__.startswith(("empty", "new_empty")):
            reading.moved_bytes += sum(map(_touched_bytes, (*activations, *_tensors(result))))

    def _pack(self, tensor: Tensor) -> tuple[Tensor, str]:
        # A layer may also save what was made before the layers, such as an encoder's result.
        maker, number = self._makers.get(storage_key(tensor)), serial_number(tensor)
        if maker and maker in (self.section, self.outside) and number not in maker.saved_storages:
            maker.saved_storages.add(number)
            maker.reading.saved_bytes += tensor.untyped_storage().nbytes()
        return tensor.detach(), self.section.block

    def _unpack(self, packed: tuple[Tensor, str]) -> Tensor:
        # Backward is in the block whose saved tensors it asks for.
        tensor, self.section.block = packed
        return tensor

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> Tensor:
        """Stand in for attention's kernel, which differs by device, and note its shape."""
        heads, qk_head_dim, v_head_dim = query.shape[-3], query.shape[-1], value.shape[-1]
        call = AttentionCall(
            heads=heads,
            kv_heads=key.shape[-3],
            qk_head_dim=qk_head_dim,
            v_head_dim=v_head_dim,
            causal=bool(is_causal),
            masked=attn_mask is not None and attn_mask.dtype == torch.bool,
            learned_bias=attn_mask is not None and attn_mask.requires_grad,
            dropout=dropout_p > 0,
        )
        self.section.reading.attention[call, key.shape[-2]] += query.numel() // heads // qk_head_dim
        if torch.is_autocast_enabled("cpu"):
            query, key, value = (tensor.bfloat16() for tensor in (query, key, value))
        output: Tensor = _FusedAttention.apply(query, key, value)  # type: ignore[no-untyped-call]
        return output.transpose(-3, -2)


class _FusedAttention(torch.autograd.Function):
    """This saves what FlashAttention does, and has its result's layout."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        *batch, heads, queries, _ = query.shape
        output = query.new_empty(*batch, queries, heads, value.shape[-1])
        log_sums = query.new_empty(*batch, queries, heads, dtype=torch.float32)
        context.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.new_empty(tensor.shape) for tensor in context.saved_tensors[:3])


def storage_key(tensor: Tensor) -> int:
    """Return the number by which a `StorageWatcher` knows the tensor's storage."""
    return id(tensor.untyped_storage())


def serial_number(tensor: Tensor) -> int:
    """Return a number that only this tensor's storage ever has. A key may be used again."""
    number: int = vars(tensor.untyped_storage()).setdefault("serial_number", next(_SERIAL_NUMBERS))
    return number


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _touched_bytes(tensor: Tensor) -> int:
    """Return a tensor's size, with the elements that it only repeats counted once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
