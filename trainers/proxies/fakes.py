"""What a proxy puts in place of all that needs peers, values, threads, the host's memory or a GPU."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autotune.schema.cluster import Cluster

from ..blocks import core
from ..blocks.router import Router, Routes
from ..internals import (
    ALL_GATHER,
    WAIT,
    WRITING_COLLECTIVES,
    fake_results_uncached,
    is_fake,
    kernels_wrapped,
    tree_leaves,
    unset_fake_temporarily,
)
from ..model import Decoder
from ..offload.host import Host, Room, as_tensor

aten = torch.ops.aten


def outputs_written(device: torch.device) -> AbstractContextManager[None]:
    """Before torch 2.13, a fake collective leaves its output as it was allocated, and the step would run on NaNs."""
    sent = torch.ones(dist.get_world_size(), device=device)
    dist.all_to_all_single(received := torch.zeros_like(sent), sent)
    return (
        nullcontext()
        if received.any()
        else kernels_wrapped(WRITING_COLLECTIVES, device.type.upper(), filled_first)
    )


def filled_first(
    _: Any, kernel: Callable[..., Any], outputs: Any, sources: Any, *others: Any
) -> Any:
    for output, source in zip(tree_leaves(outputs), tree_leaves(sources), strict=True):
        target, common = output.detach().view(-1), min(output.numel(), source.numel())
        target[:common], target[common:] = source.detach().reshape(-1)[:common], 0
    return kernel(outputs, sources, *others)


def gathers_in_one_copy(device: torch.device) -> AbstractContextManager[None]:
    """A fake gather makes one copy for each rank, and hundreds of those would be timed as compute."""
    alone = dist.new_group([dist.get_rank()]).boxed()

    def gather(
        _: Any, kernel: Callable[..., Any], output: Tensor, source: Tensor, __: Any, *others: Any
    ) -> Any:
        if source.numel():
            output.detach().view(-1, source.numel()).copy_(
                source.detach().flatten().clone()
            )  # it may lie in the output
        return output, kernel(source.new_empty(1), source.new_empty(1), alone, *others)[1]

    return kernels_wrapped([ALL_GATHER], device.type.upper(), gather)


def on_fake_tensors(op: Any, args: Any, kwargs: Any) -> Any:
    """Integers that are known, such as how many tokens go to each expert, are still worked out."""
    tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
    if tensors and all(
        not is_fake(each) and each.is_cpu and not each.is_floating_point() for each in tensors
    ):
        with unset_fake_temporarily():
            return op(*args, **kwargs)
    if any(isinstance(each, torch.UntypedStorage) for each in args):
        with fake_results_uncached():  # the cache's key would keep the storage for good
            return op(*args, **kwargs)
    if op is WAIT:  # its fake kernel makes a copy
        return args[0]
    if op is aten._local_scalar_dense.default:  # a norm, or whether one is finite
        return 1.0 if args[0].is_floating_point() else True
    if op is aten._grouped_mm.default:  # its fake kernel takes BF16 alone
        a, b, offsets = args[:3]
        return a.new_empty(*[len(offsets)] * (b.ndim == 2), len(a), b.shape[-1])
    return op(*args, **kwargs)


def state_expert_counts(chunk: Decoder, micro_batch: int) -> None:
    """Call it outside the fake mode."""

    def stated(counts_E: Tensor, _: nn.Module, __: object, routes: Routes) -> Routes:
        return routes._replace(counts_E=counts_E)

    for router in chunk.each(Router):
        assert router.imposed_Sk is not None
        counts_E = micro_batch * router.imposed_Sk.flatten().bincount(minlength=chunk.model.experts)
        router.register_forward_hook(partial(stated, counts_E))


@contextmanager
def attention_as_on(cluster: Cluster, chunks: list[Decoder]) -> Iterator[None]:
    """A GPU's kernels take windows and grouped queries differently from a CPU's."""
    generation = 0 if cluster.platform == "cpu" else core.AMPERE - ("bf16" not in cluster.formats)
    for chunk in chunks:
        for each in chunk.each(core.Core):
            each.flash_takes_window = chunk.model.suits_flash_window and cluster.platform != "rocm"
    with mock.patch.object(core, "gpu_generation", lambda _: generation):
        yield


class _Idle(Executor):
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(None)
        return done


class FakeHost(Host):
    """It has room for anything and does no work, neither of which the device's memory depends on."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._room = Room("", None, 1)

    def thread(self, name: str, prepare: Callable[[], None] | None = None) -> Executor:
        return _Idle()

    def in_memory(self, count: int, dtype: torch.dtype, *, pinned: bool = False) -> Tensor:
        with unset_fake_temporarily():
            storage = torch.empty(count, dtype=dtype, device="meta").untyped_storage()
        self._room.hold(storage, 0)
        return as_tensor(storage, dtype)

    def locked(self, count: int, dtype: torch.dtype) -> Tensor:
        return self.in_memory(count, dtype)

    def on_disk(self, count: int, dtype: torch.dtype) -> Tensor:
        return self.in_memory(count, dtype)
