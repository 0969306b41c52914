"""A process group lasts for one run, and leaves the process fit for the next."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from autotune.schema.run import FileRendezvous, Rank, SocketRendezvous

from .internals.caches import clear_dtensor_caches
from .internals.collectives import all_gather_single


def _store(rank: Rank, world_size: int) -> dist.Store | None:
    """Return the store where the ranks meet, or None to use torchrun's environment."""
    match rank.rendezvous:
        case FileRendezvous(path=path):
            return dist.FileStore(path, world_size)
        case SocketRendezvous(host=host, port=port, listen_fd=listen_fd):
            is_master = rank.index == 0
            return dist.TCPStore(
                host, port, world_size, is_master, master_listen_fd=listen_fd if is_master else None
            )
    return None


@contextmanager
def process_group(
    rank: Rank, world_size: int, device: torch.device, *, with_the_host: bool = False
) -> Iterator[None]:
    """Join the run's process group, on NCCL or gloo, and destroy it afterwards.

    `with_the_host`, a GPU's group also takes tensors that are offloaded.
    """
    on_gpu = device.type == "cuda"
    gpu_backend = "cuda:nccl,cpu:gloo" if with_the_host else "nccl"
    dist.init_process_group(
        gpu_backend if on_gpu else "gloo",
        store=_store(rank, world_size),
        rank=rank.index,
        world_size=world_size,
        device_id=device if on_gpu else None,
    )
    with _destroyed_on_exit():
        yield


@contextmanager
def fake_process_group(rank: int, world_size: int) -> Iterator[None]:
    """Act as one rank of a group without the others. Collectives return at once."""
    dist.init_process_group("fake", rank=rank, world_size=world_size)
    with _destroyed_on_exit():
        yield


@contextmanager
def _destroyed_on_exit() -> Iterator[None]:
    # If a model frees the last reference to a gloo group, it joins gloo's threads while it holds
    # the GIL, and the rank hangs for good. So hold one here, and collect the model before the group
    # goes.
    world = dist.group.WORLD
    try:
        yield
    finally:
        clear_dtensor_caches()
        gc.collect()
        dist.destroy_process_group()
        del world


def from_every_rank(figures: list[float], device: torch.device) -> torch.Tensor:
    """Gather all ranks' figures, with a row for each figure and a column for each rank."""
    own = torch.tensor(figures, dtype=torch.float64, device=device)
    gathered = own.new_empty(dist.get_world_size() * len(figures))
    all_gather_single(gathered, own)
    return gathered.view(-1, len(figures)).T
