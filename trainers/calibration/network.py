"""These benchmarks time collectives by size and group, and the links one by one.

Every rank must make the same calls, so the numbers of calls are fixed and do not follow the times.
"""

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
from ..internals.collectives import all_gather_single, reduce_scatter_single
from .timing import Call, mean_s

KINDS: tuple[CollectiveKind, ...] = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
CPU_SIZES_BYTES = (MIB // 64, MIB // 4, 2 * MIB, 16 * MIB)
GPU_SIZES_BYTES = (MIB // 16, MIB, 16 * MIB, 256 * MIB)
FEWEST_CALLS = 2
MOST_CALLS = 20
BUSY_SIZE = 512  # a matmul of a few milliseconds


def group_layouts(cluster: Cluster) -> list[tuple[int, int]]:
    """Return the size and the stride of each kind of group to time.

    First come growing groups of neighbours, and then the group with one rank of each node.
    """
    per_node, nodes = cluster.devices_on_a_node, cluster.nodes
    powers_of_two = [2**power for power in range(1, per_node.bit_length())]
    inside_a_node = [ranks for ranks in powers_of_two if per_node % ranks == 0]
    node_counts = [2**power for power in range(1, nodes.bit_length(), 2)]  # 2, 8, 32, ...
    across_nodes = [per_node * count for count in node_counts if nodes % count == 0]

    layouts = [(ranks, 1) for ranks in (*inside_a_node, per_node, *across_nodes, cluster.devices)]
    layouts.append((nodes, per_node))
    return [(ranks, stride) for ranks, stride in dict.fromkeys(layouts) if ranks > 1]


def collectives(cluster: Cluster, device: torch.device, rounds: int) -> Iterator[CollectiveTiming]:
    """Yield the slowest rank's time for each layout of groups, kind of collective and size."""
    sizes_bytes = _sizes_bytes(device)
    for ranks, stride in group_layouts(cluster):
        shape = cluster.devices // (ranks * stride), ranks, stride
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("groups", "group", "inner"))
        group = mesh.get_group("group")
        for kind in KINDS:
            for size_bytes in sizes_bytes:
                elements_per_rank = -(-size_bytes // (torch.float32.itemsize * ranks))
                whole = torch.zeros(elements_per_rank * ranks, device=device)
                count = min(MOST_CALLS, FEWEST_CALLS * sizes_bytes[-1] // size_bytes)
                collective = Collective(
                    purpose="dp", kind=kind, size_bytes=whole.nbytes, ranks=ranks, stride=stride
                )
                times_s = _times_s(_call(kind, whole, group), count, rounds, device)
                yield CollectiveTiming(collective=collective, time_s=max(times_s))


def links(cluster: Cluster, device: torch.device, rounds: int) -> Iterator[LinkTiming]:
    """Yield the rate from each rank to the next on its node, and to its peer on the next node."""
    rank = dist.get_rank()
    message = torch.zeros(_sizes_bytes(device)[-1] // torch.float32.itemsize, device=device)
    for wave in _waves(cluster):
        calls: dict[int, Call] = {}
        for source, target in wave:
            calls[source] = partial(dist.send, message, target)
            calls[target] = partial(dist.recv, message, source)
        times_s = _times_s(calls.get(rank, lambda: None), FEWEST_CALLS, rounds, device)
        for source, target in wave:
            yield LinkTiming(ranks=(source, target), bytes_per_s=message.nbytes / times_s[target])


def _waves(cluster: Cluster) -> Iterator[list[tuple[int, int]]]:
    """Yield lists of links that can be timed at once, because no rank is in two of them."""
    per_node, devices = cluster.devices_on_a_node, cluster.devices
    inside = [(rank, rank + 1) for rank in range(devices) if (rank + 1) % per_node]
    across = [(rank, rank + per_node) for rank in range(devices - per_node)]
    waves = [[pair for pair in inside if pair[0] % per_node % 2 == odd] for odd in (0, 1)]
    waves += [[pair for pair in across if pair[0] // per_node % 2 == odd] for odd in (0, 1)]
    return filter(None, waves)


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
    """Return each rank's median time for one call."""
    call()  # the first call also opens the connections
    times_s = []
    for _ in range(rounds):
        dist.barrier()
        if device.type == "cpu":
            times_s.append(_amid_work_s(call, count))
        else:
            times_s.append(mean_s(call, count, device))
    return from_every_rank([statistics.median(times_s)], device)[0].tolist()


def _amid_work_s(call: Call, count: int) -> float:
    """Return the mean time of a call that follows a matmul, as it does in training.

    Gloo's threads share the cores with the matmuls, and after one they take twice as long to be
    scheduled.
    """
    matrix = torch.ones(BUSY_SIZE, BUSY_SIZE)
    times_s = []
    for _ in range(count):
        torch.mm(matrix, matrix)
        times_s.append(mean_s(call, 1, matrix.device))
    return statistics.mean(times_s)
