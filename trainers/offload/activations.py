"""What a layer saves for backward goes to the host while the next one runs, and comes back a layer ahead of its use."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from autotune.schema.recipe import Recipe, offloaded

from ..internals import is_traceable_wrapper_subclass, tree_leaves
from ..model import Decoder, Rotation
from .host import Host, as_tensor
from .link import Link, Transfer

SMALLEST_BYTES = 1024


class _Bytes:
    """A storage, which several saved tensors may share."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.tensor = as_tensor(storage)


class _Saved(NamedTuple):
    of: _Bytes
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]


def _unpack(saved: _Saved | Tensor) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    tensor = saved.of.tensor
    return tensor.new_empty(0, dtype=saved.dtype).set_(tensor.untyped_storage(), *saved[2:])


class Stash:
    """One layer's saved tensors, of one micro-batch."""

    def __init__(self, host: Host, device: torch.device, down: Link, up: Link) -> None:
        self._host, self._device, self._down, self._up = host, device, down, up
        self._found: dict[UntypedStorage, _Bytes] = {}
        self._away: dict[_Bytes, list[Tensor]] = {}
        self._transfer: Transfer | None = None

    def collecting(self, staying: list[Tensor]) -> saved_tensors_hooks:
        self._staying = {tensor.untyped_storage() for tensor in staying}
        return saved_tensors_hooks(self._pack, _unpack)

    def _pack(self, tensor: Tensor) -> _Saved | Tensor:
        if (
            is_traceable_wrapper_subclass(tensor)
            or isinstance(tensor, nn.Parameter)
            or tensor.device != self._device
        ):
            return tensor.detach()
        storage = tensor.untyped_storage()
        if storage in self._staying or storage.nbytes() < SMALLEST_BYTES:
            return tensor.detach()
        if storage not in self._found:
            self._found[storage] = _Bytes(storage)
        return _Saved(
            self._found[storage],
            tensor.dtype,
            int(tensor.storage_offset()),
            tensor.shape,
            tensor.stride(),
        )

    def send(self) -> None:
        self._away = {each: self._host.in_pieces(len(each.tensor)) for each in self._found.values()}
        self._found, self._staying = {}, set()
        self._transfer = self._down.start(
            [(on_host, on_device) for on_device, on_host in self._pieces()]
        )
        for each in self._away:
            each.tensor = each.tensor.new_empty(0)

    def fetch(self) -> None:
        for each, pieces in self._away.items():
            each.tensor = each.tensor.new_empty(sum(map(len, pieces)))
        self._transfer = self._up.start(list(self._pieces()))
        self._away = {}  # from here on, backward frees each as it is done with it

    def wait(self) -> None:
        if self._transfer is not None:
            self._transfer.wait()

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each as it is on the device and on the host."""
        for each, pieces in self._away.items():
            yield from zip(each.tensor.split([len(piece) for piece in pieces]), pieces, strict=True)


class _Relay:
    """What the layers share: the links, and the stash that each hands to the next."""

    def __init__(self, host: Host, device: torch.device) -> None:
        self.new_stash = partial(Stash, host, device, Link(host, device), Link(host, device))
        self.last_stash: Stash | None = None


class Offloaded(nn.Module):
    """The last layer keeps its own, since backward needs them first."""

    def __init__(self, layer: nn.Module, relay: _Relay, *, last: bool) -> None:
        super().__init__()
        self.layer, self.relay, self.last = layer, relay, last

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        before, stash = self.relay.last_stash, self.relay.new_stash()
        if self.last:
            out_BSD: Tensor = self.layer(x_BSD, rotation)
        else:
            with stash.collecting(
                [*self.parameters(), *(tree_leaves(rotation) if rotation is not None else ())]
            ):
                out_BSD = self.layer(x_BSD, rotation)
            stash.send()
        self.relay.last_stash = None if self.last else stash
        if before is not None:
            before.wait()

        def as_backward_arrives(_: Tensor) -> None:
            stash.wait()
            if before is not None:
                before.fetch()

        out_BSD.register_hook(as_backward_arrives)
        return out_BSD


def apply_activation_offload(
    decoder: Decoder, recipe: Recipe, host: Host, device: torch.device
) -> None:
    if "activations" in offloaded(recipe.offload):
        relay, count = _Relay(host, device), len(decoder.layers)
        for index, layer in enumerate(decoder.layers):
            decoder.layers[index] = Offloaded(layer, relay, last=index == count - 1)
