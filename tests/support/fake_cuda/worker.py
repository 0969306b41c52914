"""This module runs the built-in trainer on the fake GPU, in the process that has it."""

from contextlib import closing, nullcontext
from pkgutil import resolve_name

import torch
from torch._dynamo.utils import counters

from autotune.trainers.fake_gpu.driver import state
from autotune.trainers.fake_gpu.tensors import FAKE_MODE, Gpu
from support.fake_cuda import AttentionCall, Record, faults


class WatchedGpu(Gpu):
    """This GPU also notes what each attention kernel is given."""

    def _on_gpu(self, func, args, kwargs, tensors):
        if "attention" in str(func) and "backward" not in str(func):
            inputs = args[:3]
            call = AttentionCall(
                func.__name__.removesuffix(".default"),
                torch.nn.attention.current_flash_attention_impl(),
                [tuple(x.shape) for x in inputs],
                [x.stride() for x in inputs],
            )
            self.record.attention.append(call)
        return super()._on_gpu(func, args, kwargs, tensors)


def shorten_timing_loops():
    """Cut the timing loops short. These constants are all that is changed of the trainers."""
    from autotune.trainers import device
    from autotune.trainers.calibration import measure

    device.MATMUL_PROBE_S = 0.05
    measure.ROUNDS = measure.QUICK_ROUNDS = 1
    measure.GPU_REPEAT_S = 1e-6


def record(run, entry, rank, steps, held_bytes, fault):
    """Run one rank, and return its `Record`."""
    found = Record()
    device = torch.device("cuda", rank.device_index)
    if device != state.gpu.device:
        FAKE_MODE.cache_clear()  # it remembers which GPU a bare "cuda" meant
    state.gpu = WatchedGpu(found, device)
    state.held_bytes = held_bytes
    graphs_before = counters["stats"]["unique_graphs"]
    planted = getattr(faults, fault)() if fault else nullcontext()
    with planted, state.gpu, closing(resolve_name(entry)(run, rank)) as events:
        for event in events:
            found.events.append(event)
            if len(found.steps) == steps:
                break
    found.graphs = counters["stats"]["unique_graphs"] - graphs_before
    return found
