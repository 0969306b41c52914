"""`trainer=slice` times a few of transformers' layers and both ends in the Trainer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch

from autotune.rules.proxies import slice_layers
from autotune.schema.readings import Slice
from autotune.schema.run import Event, Failure, Rank, Run

from ..memory import memory_meter
from ..proxies.segments import Mark
from ..proxies.slice import SliceTimer, run_slice
from .proxy import Proxy
from .weights import show_weights


def time_slice(run: Run, rank: Rank) -> Iterator[Event]:
    """Time a slice of the run, and yield it as a Slice. Its cluster is the whole job's."""
    return run_slice(run, rank, _measure)


def _measure(run: Run, device: torch.device) -> Slice | Failure:
    proxy = _TimedProxy(run, device)
    proxy.train(run.steps)
    return proxy.result()


class _TimedProxy(Proxy):
    def __init__(self, run: Run, device: torch.device) -> None:
        super().__init__(run, device, slice_layers(run.problem, run.recipe))
        self._timer: SliceTimer

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        super().on_train_begin(*args, **kwargs)
        # Until now the device has held the layers whole, which the job's devices never do.
        meter = memory_meter(self._device, self.run.problem.cluster.memory_bytes)
        self._timer = SliceTimer(self.run, self._device, meter, meshes=None)
        with meter.watching():
            show_weights(self.trainer)

    def mark(self, mark: Mark) -> None:
        self._timer.mark(mark)

    def step(self, number: int) -> AbstractContextManager[None]:
        return self._timer.step(number)

    def result(self) -> Slice | Failure:
        """Return the slice. The Trainer has no ZeRO-1, so a rank steps all that it holds."""
        return self._timer.result(self.trained_elements, stepped_shares=(1.0, 1.0))
