"""Device meshes say which ranks work together.

Attention and the experts lay two grids over the ranks of a stage, as Megatron-Core's parallel
folding does:

    pp x dp x cp x tp  =  pp x expert dp x ep x expert tp

The last dimension is the inner one: its ranks are consecutive, and so share a node.
"""

import math

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe


class Peers:
    """Peers are the ranks that hold the same weights, and the groups that shard one copy."""

    def __init__(self, device_type: str, recipe: Recipe, **inner: int) -> None:
        """Build the meshes. `inner` gives the sizes of the dimensions that split the weights."""
        stride = math.prod(inner.values())
        count = dist.get_world_size() // (recipe.pp * stride)

        def peers_within(group: int) -> int:
            """Return how many peers there are within a shard group's ranks.

            Expert parallelism takes up some of them, which leaves fewer to share each expert.
            """
            return group // math.gcd(group, stride // recipe.tp)

        shards = peers_within(recipe.shard_group) if recipe.shard_group else count
        hybrid = shards < count and recipe.zero >= 2
        dims = {"replicas": count // shards, "dp": shards} if hybrid else {"dp": count}
        self.grid = _grid(device_type, keep=tuple(dims), pp=recipe.pp, **dims, **inner)
        self.weights = self.grid[tuple(dims)]
        self.optimizer_state = self.weights
        if shards < count and recipe.zero == 1:
            self.optimizer_state = _groups(device_type, shards, stride)["group"]
        self.secondary: DeviceMesh | None = None
        if recipe.secondary_shard_group:
            secondary_shards = peers_within(recipe.secondary_shard_group)
            self.secondary = _groups(device_type, secondary_shards, stride)


class Meshes:
    """These are a rank's coordinates and meshes. A mesh is None where it would have one rank.

    Every rank must build them, whatever its stage holds, because making a group is a collective.
    """

    def __init__(self, problem: Problem, recipe: Recipe, device_type: str) -> None:
        rank = dist.get_rank()
        tp, cp = recipe.tp, recipe.cp
        self.stage, rank_in_stage = divmod(rank, problem.cluster.devices // recipe.pp)
        self.dp_rank = rank_in_stage // (cp * tp)
        self.cp_rank = rank // tp % cp
        self.tp_rank = rank % tp

        self.dense = Peers(device_type, recipe, tp=tp)
        self.tp = _dimension(self.dense.grid, "tp")
        self.pp = _dimension(self.dense.grid, "pp")
        self.cp = _groups(device_type, cp, tp)["group"] if cp > 1 else None

        # ZeRO++ sums gradients along a node's ranks, which is the second dimension, and then the
        # first.
        self.nodes = None
        if recipe.collective_dtype and problem.cluster.nodes > 1:
            self.nodes = _groups(device_type, dist.get_world_size() // problem.cluster.nodes, 1)

        self.experts = self.ep = self.expert_tp = None
        if problem.model.experts and max(tp, recipe.ep) > 1:
            # Expert parallelism takes over tp's ranks first, and what is left of tp splits each
            # expert.
            self.experts = Peers(device_type, recipe, ep=recipe.ep, tp=max(1, tp // recipe.ep))
            self.ep = _dimension(self.experts.grid, "ep")
            self.expert_tp = _dimension(self.experts.grid, "tp")


def _grid(device_type: str, *, keep: tuple[str, ...], **sizes: int) -> DeviceMesh:
    """Return a mesh of all ranks, with the given dimensions from the outermost in.

    A dimension of one rank would cost a process group for nothing, so it is left out unless it is
    in `keep`.
    """
    dims = {name: size for name, size in sizes.items() if size > 1 or name in keep}
    return init_device_mesh(device_type, tuple(dims.values()), mesh_dim_names=tuple(dims))


def _groups(device_type: str, size: int, stride: int) -> DeviceMesh:
    """Return a mesh whose "group" dimension has `size` ranks, `stride` apart."""
    dims = "groups", "group"
    count = dist.get_world_size() // (size * stride)
    return _grid(device_type, keep=dims, groups=count, group=size, inner=stride)[dims]


def _dimension(grid: DeviceMesh, name: str) -> DeviceMesh | None:
    return grid[name] if name in (grid.mesh_dim_names or ()) else None
