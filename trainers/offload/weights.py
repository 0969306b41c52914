"""The weights of a model whose optimizer is on the host: kept on the device, or streamed through a window."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..internals import all_gather_single
from ..model import Decoder
from .host import as_tensor
from .link import Link, Transfer


class Weight:
    """One parameter as a flat row in equal parts, one for each rank of a group.

    This rank's part lives in `home`. If that is not the parameter's own memory, the parameter has memory only while
    it is needed. Autograd keeps seeing the same tensor, whose storage shrinks to nothing and grows again.
    """

    def __init__(
        self, parameter: nn.Parameter, device: torch.device, group: dist.ProcessGroup | None
    ) -> None:
        """The parameter is on the meta device. Without a group, the rank has all of it."""
        self.parameter, self._group = parameter, group
        rank, ranks = (group.rank(), group.size()) if group else (0, 1)
        self.count = -(-parameter.numel() // ranks)
        self.span = slice(rank * self.count, (rank + 1) * self.count)
        self._storage = torch.zeros(
            ranks * self.count, dtype=parameter.dtype, device=device
        ).untyped_storage()
        self._whole = as_tensor(self._storage, parameter.dtype)
        self.home = self._mine = self._whole[self.span]
        self._arriving: Transfer | None = None
        self._complete = False
        shaped = self._whole.new_empty(0).set_(
            self._storage, 0, parameter.shape, parameter.stride()
        )
        torch.utils.swap_tensors(parameter, nn.Parameter(shaped, parameter.requires_grad))

    @property
    def is_streamed(self) -> bool:
        return self.home is not self._mine

    def stream_from(self, home: Tensor) -> None:
        self.home = home
        self.drop()

    def fetch(self, link: Link) -> None:
        if not self._storage.nbytes():
            self._storage.resize_(self._whole.nbytes)
            self._arriving = link.start([(self._mine, self.home)])

    def wait(self) -> None:
        """For all of it, once it has been fetched or updated."""
        if self._arriving is not None:
            self._arriving.wait()
        if self._group and not self._complete:
            all_gather_single(self._whole, self._mine, self._group)
        self._arriving, self._complete = None, True

    def drop(self) -> None:
        """What the device has is out of date, or no longer needed."""
        if self._arriving is not None:
            self._arriving.wait()
        if self.is_streamed:
            self._storage.resize_(0)
        self._arriving, self._complete = None, False


class Window:
    """The device holds the unit that runs and the one that runs next. A unit is a layer, or an end of the model."""

    def __init__(self, decoder: Decoder, weights: dict[nn.Parameter, Weight], link: Link) -> None:
        units: list[list[nn.Module | None]] = [[decoder.embedding, decoder.positions]]
        units += ([layer] for layer in decoder.layers)
        units.append([decoder.norm, decoder.head])
        self._units = [
            [
                weights[parameter]
                for module in unit
                if module is not None
                for parameter in module.parameters()
            ]
            for unit in units
        ]
        self._link = link
        self._held: list[Weight] = []
        for index, (first, *_) in enumerate(units):
            assert first is not None
            first.register_forward_pre_hook(partial(self._before_forward, index))

    def _before_forward(self, index: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        is_last = index == len(self._units) - 1
        self._hold(self._units[index], self._units[index - 1 if is_last else index + 1])
        if inputs[0].requires_grad:
            inputs[0].register_hook(partial(self._before_backward, index - 1))

    def _before_backward(self, index: int, _: Tensor) -> None:
        """The embedding's backward does not read its table."""
        self._hold(self._units[index] if index else [], self._units[index - 1] if index > 1 else [])

    def empty(self) -> None:
        self._hold([], [])

    def _hold(self, now: Sequence[Weight], soon: Sequence[Weight]) -> None:
        held, self._held = self._held, [*now, *soon]
        for weight in held:
            if weight not in self._held:
                weight.drop()
        for weight in self._held:
            weight.fetch(self._link)
        for weight in now:
            weight.wait()
