"""A proxy uses these in place of all that needs peers, values, threads, host memory or a GPU."""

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
from ..internals.collectives import ALL_GATHER, WAIT, WRITING_COLLECTIVES
from ..internals.dispatch import (
    fake_results_uncached,
    is_fake,
    kernels_wrapped,
    tree_leaves,
    unset_fake_temporarily,
)
from ..model import Decoder
from ..offload.host import Host, Quota, as_tensor

aten = torch.ops.aten


def outputs_written(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which every fake collective writes its output.

    Before torch 2.13 it leaves the output as it was allocated, and the step would run on NaNs.
    """
    sent = torch.ones(dist.get_world_size(), device=device)
    received = torch.zeros_like(sent)
    dist.all_to_all_single(received, sent)
    if received.any():
        return nullcontext()
    return kernels_wrapped(WRITING_COLLECTIVES, device.type.upper(), filled_first)


def filled_first(
    _: Any, kernel: Callable[..., Any], outputs: Any, sources: Any, *others: Any
) -> Any:
    """Fill a collective's outputs from its sources, padded with zeros, and then run it."""
    for output, source in zip(tree_leaves(outputs), tree_leaves(sources), strict=True):
        target = output.detach().view(-1)
        common = min(output.numel(), source.numel())
        target[:common] = source.detach().reshape(-1)[:common]
        target[common:] = 0
    return kernel(outputs, sources, *others)


def gathers_in_one_copy(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which a fake all-gather is a single broadcasting copy.

    Torch's makes one copy for each rank, and hundreds of those would be timed as compute.
    """
    alone = dist.new_group([dist.get_rank()]).boxed()

    def gather(
        _: Any, kernel: Callable[..., Any], output: Tensor, source: Tensor, __: Any, *others: Any
    ) -> Any:
        if source.numel():
            # The source is cloned because it may lie inside the output.
            output.detach().view(-1, source.numel()).copy_(source.detach().flatten().clone())
        # The caller needs a handle to wait on, which a tiny gather on this rank alone provides.
        _, work = kernel(source.new_empty(1), source.new_empty(1), alone, *others)
        return output, work

    return kernels_wrapped([ALL_GATHER], device.type.upper(), gather)


def on_fake_tensors(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator in the fake mode, and correct what torch fakes wrongly.

    Integers that are known, such as how many tokens go to each expert, are still computed.
    """
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    if tensors and all(map(_has_known_integers, tensors)):
        with unset_fake_temporarily():
            return op(*args, **kwargs)
    if any(isinstance(arg, torch.UntypedStorage) for arg in args):
        with fake_results_uncached():  # the cache's key would keep the storage for good
            return op(*args, **kwargs)
    if op is WAIT:  # its fake kernel makes a copy
        return args[0]
    if op is aten._local_scalar_dense.default:  # a norm, or whether one is finite
        return 1.0 if args[0].is_floating_point() else True
    if op is aten._grouped_mm.default:  # its fake kernel takes BF16 alone
        a, b, offsets = args[:3]
        if b.ndim == 2:  # the weights' gradient, with a matrix for each expert
            return a.new_empty(len(offsets), len(a), b.shape[-1])
        return a.new_empty(len(a), b.shape[-1])
    return op(*args, **kwargs)


def _has_known_integers(tensor: Tensor) -> bool:
    return not is_fake(tensor) and tensor.is_cpu and not tensor.is_floating_point()


def state_expert_counts(chunk: Decoder, micro_batch: int) -> None:
    """Have each router return real counts of tokens, from its imposed experts.

    Call it outside the fake mode.
    """

    def stated(counts_E: Tensor, _: nn.Module, __: object, routes: Routes) -> Routes:
        return routes._replace(counts_E=counts_E)

    for router in chunk.modules_of(Router):
        assert router.imposed_Sk is not None
        counts_E = micro_batch * router.imposed_Sk.flatten().bincount(minlength=chunk.model.experts)
        router.register_forward_hook(partial(stated, counts_E))


@contextmanager
def attention_as_on(cluster: Cluster, chunks: list[Decoder]) -> Iterator[None]:
    """Make attention choose its kernels as it would on the cluster's device.

    A GPU's kernels take windows and grouped queries differently from a CPU's.
    """
    if cluster.platform == "cpu":
        generation = 0
    elif "bf16" in cluster.formats:
        generation = core.AMPERE
    else:
        generation = core.AMPERE - 1
    for chunk in chunks:
        flash_takes_window = chunk.model.suits_flash_window and cluster.platform != "rocm"
        for attention in chunk.modules_of(core.CoreAttention):
            attention.flash_takes_window = flash_takes_window
    with mock.patch.object(core, "gpu_generation", lambda _: generation):
        yield


class _IdleExecutor(Executor):
    """This executor runs nothing, and reports all work as done."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(None)
        return done


class FakeHost(Host):
    """This host has unlimited capacity and does no work.

    The device's memory depends on neither.
    """

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._unlimited = Quota("", None, 1)

    def thread(self, name: str, prepare: Callable[[], None] | None = None) -> Executor:
        """Return a thread that runs nothing."""
        return _IdleExecutor()

    def in_memory(self, count: int, dtype: torch.dtype, *, pinned: bool = False) -> Tensor:
        """Return a tensor that counts as offloaded and has no memory."""
        with unset_fake_temporarily():
            storage = torch.empty(count, dtype=dtype, device="meta").untyped_storage()
        self._unlimited.hold(storage, 0)
        return as_tensor(storage, dtype)

    def locked(self, count: int, dtype: torch.dtype) -> Tensor:
        """Return a tensor as `in_memory` does."""
        return self.in_memory(count, dtype)

    def on_disk(self, count: int, dtype: torch.dtype) -> Tensor:
        """Return a tensor as `in_memory` does."""
        return self.in_memory(count, dtype)
