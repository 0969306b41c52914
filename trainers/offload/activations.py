"""Activation offload keeps what each layer saves for backward in the host's memory.

A layer's tensors leave while the next layer runs, and come back one layer ahead of their use.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from autotune.schema.offload import offloaded
from autotune.schema.recipe import Recipe

from ..blocks.rope import Rotation
from ..internals.dispatch import is_traceable_wrapper_subclass
from ..model import Decoder
from .host import Host, as_tensor
from .link import Link, Transfer

SMALLEST_BYTES = 1024  # a smaller storage stays on the device


class _SavedStorage:
    """This is a storage as flat bytes, which are empty while it is on the host.

    Several saved tensors may share it.
    """

    def __init__(self, storage: UntypedStorage) -> None:
        self.flat = as_tensor(storage)


class _SavedView(NamedTuple):
    """This is all that is needed to rebuild a saved tensor from its storage."""

    storage: _SavedStorage
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]


def _unpack(saved: _SavedView | Tensor) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    flat = saved.storage.flat
    tensor = flat.new_empty(0, dtype=saved.dtype)
    return tensor.set_(flat.untyped_storage(), saved.offset, saved.shape, saved.stride)


class Stash:
    """A stash holds the tensors that one layer saves for one micro-batch."""

    def __init__(self, host: Host, device: torch.device, to_host: Link, to_device: Link) -> None:
        self._host = host
        self._device = device
        self._to_host = to_host
        self._to_device = to_device
        self._staying: set[UntypedStorage] = set()
        self._collected: dict[UntypedStorage, _SavedStorage] = {}
        self._on_host: dict[_SavedStorage, list[Tensor]] = {}
        self._transfer: Transfer | None = None

    def collecting(self, staying: list[Tensor]) -> saved_tensors_hooks:
        """Return a context that collects what autograd saves, except the `staying` tensors."""
        self._staying = {tensor.untyped_storage() for tensor in staying}
        return saved_tensors_hooks(self._pack, _unpack)

    def _pack(self, tensor: Tensor) -> _SavedView | Tensor:
        if (
            is_traceable_wrapper_subclass(tensor)
            or isinstance(tensor, nn.Parameter)
            or tensor.device != self._device
        ):
            return tensor.detach()
        storage = tensor.untyped_storage()
        if storage in self._staying or storage.nbytes() < SMALLEST_BYTES:
            return tensor.detach()
        if storage not in self._collected:
            self._collected[storage] = _SavedStorage(storage)
        offset = int(tensor.storage_offset())
        saved = self._collected[storage]
        return _SavedView(saved, tensor.dtype, offset, tensor.shape, tensor.stride())

    def send(self) -> None:
        """Start copying the tensors to the host. `wait` then frees them on the device."""
        self._on_host = {
            saved: self._host.in_pieces(len(saved.flat)) for saved in self._collected.values()
        }
        self._collected = {}
        self._staying = set()
        copies = [(on_host, on_device) for on_device, on_host in self._pieces()]
        self._transfer = self._to_host.start(copies)
        for saved in self._on_host:
            saved.flat = saved.flat.new_empty(0)

    def fetch(self) -> None:
        """Start copying the tensors back to the device."""
        for saved, pieces in self._on_host.items():
            saved.flat = saved.flat.new_empty(sum(map(len, pieces)))
        self._transfer = self._to_device.start(list(self._pieces()))
        self._on_host = {}  # from here on, backward frees each storage once it is done with it

    def wait(self) -> None:
        """Wait for the last `send` or `fetch` to finish."""
        if self._transfer is not None:
            self._transfer.wait()

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each piece of each storage, as it is on the device and on the host."""
        for saved, on_host in self._on_host.items():
            on_device = saved.flat.split([len(piece) for piece in on_host])
            yield from zip(on_device, on_host, strict=True)


class _SharedState:
    """The layers share their links, and each hands its stash to the next."""

    def __init__(self, host: Host, device: torch.device) -> None:
        self.new_stash = partial(Stash, host, device, Link(host, device), Link(host, device))
        self.last_stash: Stash | None = None


class OffloadedLayer(nn.Module):
    """This wrapper offloads a layer's activations.

    The last layer keeps its own, since backward needs them first.
    """

    def __init__(self, layer: nn.Module, shared: _SharedState, *, last: bool) -> None:
        super().__init__()
        self.layer = layer
        self.shared = shared
        self.last = last

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        """Run the layer, and have its backward fetch the previous layer's activations."""
        previous = self.shared.last_stash
        stash = self.shared.new_stash()
        if self.last:
            out_BSD: Tensor = self.layer(x_BSD, rotation)
        else:
            with stash.collecting(staying=[*self.parameters(), *(rotation or ())]):
                out_BSD = self.layer(x_BSD, rotation)
            stash.send()
        self.shared.last_stash = None if self.last else stash
        if previous is not None:
            previous.wait()

        def before_backward(_: Tensor) -> None:
            stash.wait()
            if previous is not None:
                previous.fetch()

        out_BSD.register_hook(before_backward)
        return out_BSD


def apply_activation_offload(
    decoder: Decoder, recipe: Recipe, host: Host, device: torch.device
) -> None:
    """Wrap each layer so that its activations go to the host, if the recipe offloads them."""
    if "activations" not in offloaded(recipe.offload):
        return
    shared = _SharedState(host, device)
    last_index = len(decoder.layers) - 1
    for index, layer in enumerate(decoder.layers):
        decoder.layers[index] = OffloadedLayer(layer, shared, last=index == last_index)
