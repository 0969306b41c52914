"""Collectives by size and group, and the links one by one. Every rank makes the same calls, so the counts are fixed."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from autotune.schema.calibration import CollectiveTiming, LinkTiming
from autotune.schema.cluster import Cluster
from autotune.schema.readings import Collective, CollectiveKind
from autotune.schema.units import MIB

from ..group import from_every_rank
from ..internals import all_gather_single, reduce_scatter_single
from .timing import Call, mean_s

KINDS: tuple[CollectiveKind, ...] = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
CPU_SIZES_BYTES = (MIB // 64, MIB // 4, 2 * MIB, 16 * MIB)
GPU_SIZES_BYTES = (MIB // 16, MIB, 16 * MIB, 256 * MIB)
FEWEST_CALLS, MOST_CALLS = 2, 20
BUSY_SIZE = 512  # a matmul of a few milliseconds


def group_layouts(cluster: Cluster) -> list[tuple[int, int]]:
    """Ranks and stride: growing groups of neighbours, and then one rank of each node."""
    node, devices = cluster.devices_on_a_node, cluster.devices
    inside = [2**power for power in range(1, node.bit_length()) if node % 2**power == 0]
    across = [
        node * 2**power
        for power in range(1, cluster.nodes.bit_length(), 2)
        if cluster.nodes % 2**power == 0
    ]
    layouts = [*((ranks, 1) for ranks in (*inside, node, *across, devices)), (cluster.nodes, node)]
    return [layout for layout in dict.fromkeys(layouts) if layout[0] > 1]


def collectives(cluster: Cluster, device: torch.device, rounds: int) -> Iterator[CollectiveTiming]:
    sizes_bytes = _sizes_bytes(device)
    for ranks, stride in group_layouts(cluster):
        shape = cluster.devices // (ranks * stride), ranks, stride
        group = init_device_mesh(
            device.type, shape, mesh_dim_names=("groups", "group", "inner")
        ).get_group("group")
        for kind in KINDS:
            for size_bytes in sizes_bytes:
                whole = torch.zeros(-(-size_bytes // (4 * ranks)) * ranks, device=device)
                count = min(MOST_CALLS, FEWEST_CALLS * sizes_bytes[-1] // size_bytes)
                yield CollectiveTiming(
                    collective=Collective(
                        purpose="dp", kind=kind, size_bytes=whole.nbytes, ranks=ranks, stride=stride
                    ),
                    time_s=max(_times_s(_call(kind, whole, group), count, rounds, device)),
                )


def links(cluster: Cluster, device: torch.device, rounds: int) -> Iterator[LinkTiming]:
    """From each rank to the next on its node, and to its like on the next node. No rank is in two at once."""
    rank, node, sent = (
        dist.get_rank(),
        cluster.devices_on_a_node,
        torch.zeros(_sizes_bytes(device)[-1] // 4, device=device),
    )
    inside = [(each, each + 1) for each in range(cluster.devices) if (each + 1) % node]
    across = [(each, each + node) for each in range(cluster.devices - node)]
    waves = [[pair for pair in inside if pair[0] % node % 2 == odd] for odd in (0, 1)]
    waves += [[pair for pair in across if pair[0] // node % 2 == odd] for odd in (0, 1)]
    for wave in filter(None, waves):
        calls: dict[int, Call] = {
            source: partial(dist.send, sent, target) for source, target in wave
        }
        calls |= {target: partial(dist.recv, sent, source) for source, target in wave}
        times_s = _times_s(calls.get(rank, lambda: None), FEWEST_CALLS, rounds, device)
        yield from (
            LinkTiming(ranks=pair, bytes_per_s=sent.nbytes / times_s[pair[1]]) for pair in wave
        )


def _sizes_bytes(device: torch.device) -> tuple[int, ...]:
    return CPU_SIZES_BYTES if device.type == "cpu" else GPU_SIZES_BYTES


def _call(kind: CollectiveKind, whole: torch.Tensor, group: dist.ProcessGroup) -> Call:
    if kind == "all_reduce":
        return partial(dist.all_reduce, whole, group=group)
    if kind == "all_to_all":
        return partial(dist.all_to_all_single, torch.empty_like(whole), whole, group=group)
    part = whole.new_zeros(len(whole) // group.size())
    if kind == "all_gather":
        return partial(all_gather_single, whole, part, group=group)
    return partial(reduce_scatter_single, part, whole, group=group)


def _times_s(call: Call, count: int, rounds: int, device: torch.device) -> list[float]:
    """Each rank's median. The first call also opens the connections."""
    call()
    times_s = []
    for _ in range(rounds):
        dist.barrier()
        times_s.append(
            _amid_work_s(call, count) if device.type == "cpu" else mean_s(call, count, device)
        )
    return from_every_rank([statistics.median(times_s)], device)[0].tolist()


def _amid_work_s(call: Call, count: int) -> float:
    """Gloo's threads share the cores with the matmuls, and after one of those they take twice as long to get a turn."""
    matrix, times_s = torch.ones(BUSY_SIZE, BUSY_SIZE), []
    for _ in range(count):
        torch.mm(matrix, matrix)
        times_s.append(mean_s(call, 1, matrix.device))
    return statistics.mean(times_s)
