"""With the optimizer on the host, weights stay on the device or stream through a window."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..internals.collectives import all_gather_single
from ..model import Decoder
from .host import as_tensor
from .link import Link, Transfer


class FlatWeight:
    """This is one parameter, flattened and cut into equal shards for the ranks of a group.

    This rank's shard lives in `home`. If that is not the parameter's own memory, the parameter is
    streamed: it has memory only while it is needed. Autograd keeps seeing the same tensor, whose
    storage shrinks to nothing and grows again.
    """

    def __init__(
        self, parameter: nn.Parameter, device: torch.device, group: dist.ProcessGroup | None
    ) -> None:
        """Give memory to a meta parameter. Without a group, this rank has all of it."""
        self.parameter = parameter
        self._group = group
        rank, ranks = (group.rank(), group.size()) if group else (0, 1)
        self.count = -(-parameter.numel() // ranks)
        self.span = slice(rank * self.count, (rank + 1) * self.count)
        zeros = torch.zeros(ranks * self.count, dtype=parameter.dtype, device=device)
        self._storage = zeros.untyped_storage()
        self._whole = as_tensor(self._storage, parameter.dtype)
        self.home = self._own_shard = self._whole[self.span]
        self._arriving: Transfer | None = None
        self._complete = False
        shaped = self._whole.new_empty(0)
        shaped.set_(self._storage, 0, parameter.shape, parameter.stride())
        torch.utils.swap_tensors(parameter, nn.Parameter(shaped, parameter.requires_grad))

    @property
    def is_streamed(self) -> bool:
        """Return whether this rank's shard lives outside the parameter's memory."""
        return self.home is not self._own_shard

    def stream_from(self, home: Tensor) -> None:
        """Keep this rank's shard in `home`, and free the parameter's memory."""
        self.home = home
        self.drop()

    def fetch(self, link: Link) -> None:
        """Allocate the parameter and start copying this rank's shard in, if it is not there."""
        if not self._storage.nbytes():
            self._storage.resize_(self._whole.nbytes)
            self._arriving = link.start([(self._own_shard, self.home)])

    def wait(self) -> None:
        """Wait for this rank's shard, and gather the others if they are missing or stale."""
        if self._arriving is not None:
            self._arriving.wait()
        if self._group and not self._complete:
            all_gather_single(self._whole, self._own_shard, self._group)
        self._arriving, self._complete = None, True

    def drop(self) -> None:
        """Mark the device's copy as stale, and free it if the weight is streamed."""
        if self._arriving is not None:
            self._arriving.wait()
        if self.is_streamed:
            self._storage.resize_(0)
        self._arriving, self._complete = None, False


class WeightWindow:
    """The window keeps two units on the device: the one that runs, and the one that runs next.

    A unit is a layer, or an end of the model.
    """

    def __init__(
        self, decoder: Decoder, weights: dict[nn.Parameter, FlatWeight], link: Link
    ) -> None:
        units: list[list[nn.Module | None]] = [[decoder.embedding, decoder.positions]]
        units += ([layer] for layer in decoder.layers)
        units.append([decoder.norm, decoder.head])
        self._units = [[weights[parameter] for parameter in _parameters(unit)] for unit in units]
        self._link = link
        self._held: list[FlatWeight] = []
        for index, (first, *_) in enumerate(units):
            assert first is not None
            first.register_forward_pre_hook(partial(self._before_forward, index))

    def _before_forward(self, index: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        is_last = index == len(self._units) - 1
        next_index = index - 1 if is_last else index + 1  # backward follows the last unit
        self._hold(self._units[index], self._units[next_index])
        if inputs[0].requires_grad:
            inputs[0].register_hook(partial(self._before_backward, index - 1))

    def _before_backward(self, index: int, _: Tensor) -> None:
        # Unit 0 is the embedding, whose backward does not read its weight.
        now = self._units[index] if index > 0 else []
        soon = self._units[index - 1] if index > 1 else []
        self._hold(now, soon)

    def empty(self) -> None:
        """Free every weight that the window holds."""
        self._hold([], [])

    def _hold(self, now: Sequence[FlatWeight], soon: Sequence[FlatWeight]) -> None:
        """Fetch both lists of weights, wait for those needed `now`, and drop all others."""
        held_before = self._held
        self._held = [*now, *soon]
        for weight in held_before:
            if weight not in self._held:
                weight.drop()
        for weight in self._held:
            weight.fetch(self._link)
        for weight in now:
            weight.wait()


def _parameters(modules: Sequence[nn.Module | None]) -> Iterator[nn.Parameter]:
    for module in modules:
        if module is not None:
            yield from module.parameters()
