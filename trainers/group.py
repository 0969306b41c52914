"""A process group that lasts for one run, and leaves the process fit for the next."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from autotune.schema.run import FileRendezvous, Rank, SocketRendezvous

from .internals import all_gather_single, clear_dtensor_caches


def _store(rank: Rank, world_size: int) -> dist.Store | None:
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
def process_group(rank: Rank, world_size: int, device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=_store(rank, world_size),
        rank=rank.index,
        world_size=world_size,
        device_id=device if on_gpu else None,
    )
    with _left_cleanly():
        yield


@contextmanager
def fake_process_group(rank: int, world_size: int) -> Iterator[None]:
    """One rank of any number, without the others. Its collectives return at once."""
    dist.init_process_group("fake", rank=rank, world_size=world_size)
    with _left_cleanly():
        yield


@contextmanager
def _left_cleanly() -> Iterator[None]:
    # If a model frees the last reference to a gloo group, it joins gloo's threads while it holds the GIL, and the
    # rank hangs for good. So hold one here, and collect the model before the group goes.
    world = dist.group.WORLD
    try:
        yield
    finally:
        clear_dtensor_caches()
        gc.collect()
        dist.destroy_process_group()
        del world


def from_every_rank(figures: list[float], device: torch.device) -> torch.Tensor:
    """One row a figure, one column a rank."""
    mine = torch.tensor(figures, dtype=torch.float64, device=device)
    gathered = mine.new_empty(dist.get_world_size() * len(figures))
    all_gather_single(gathered, mine)
    return gathered.view(-1, len(figures)).T
