"""Which ranks work together.

Attention and the experts lay two grids over the ranks of a stage, as Megatron-Core's parallel folding does:

    pp x dp x cp x tp  =  pp x expert dp x ep x expert tp

The last dimension is the inner one: its ranks are consecutive, and so share a node.
"""

import math

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe


class Peers:
    """The ranks that hold the same weights, and the groups among them that share one copy."""

    def __init__(self, device_type: str, recipe: Recipe, **inner: int) -> None:
        stride = math.prod(inner.values())
        count = dist.get_world_size() // (recipe.pp * stride)

        def on_the_same_ranks(group: int) -> int:
            """Expert parallelism takes up some of a group's ranks, which leaves fewer to share each expert."""
            return group // math.gcd(group, stride // recipe.tp)

        shards = on_the_same_ranks(recipe.shard_group) if recipe.shard_group else count
        hybrid = shards < count and recipe.zero >= 2
        dims = {"replicas": count // shards, "dp": shards} if hybrid else {"dp": count}
        self.grid = _grid(device_type, keep=tuple(dims), pp=recipe.pp, **dims, **inner)
        self.weights = self.grid[tuple(dims)]
        self.optimizer_state = self.weights
        if shards < count and recipe.zero == 1:
            self.optimizer_state = _groups(device_type, shards, stride)["group"]
        self.second_copy: DeviceMesh | None = None
        if recipe.secondary_shard_group:
            self.second_copy = _groups(
                device_type, on_the_same_ranks(recipe.secondary_shard_group), stride
            )


class Meshes:
    """Every rank must build these, whatever its stage holds: making a group is a collective."""

    def __init__(self, problem: Problem, recipe: Recipe, device_type: str) -> None:
        rank, tp, cp = dist.get_rank(), recipe.tp, recipe.cp
        self.stage, in_stage = divmod(rank, problem.cluster.devices // recipe.pp)
        self.dp_rank, self.cp_rank, self.tp_rank = in_stage // (cp * tp), rank // tp % cp, rank % tp

        self.dense = Peers(device_type, recipe, tp=tp)
        self.tp, self.pp = _dimension(self.dense.grid, "tp"), _dimension(self.dense.grid, "pp")
        self.cp = _groups(device_type, cp, tp)["group"] if cp > 1 else None

        self.experts = self.ep = self.expert_tp = None
        if problem.model.experts and max(tp, recipe.ep) > 1:
            # Expert parallelism takes over tp's ranks first, and what is left of tp splits each expert.
            self.experts = Peers(device_type, recipe, ep=recipe.ep, tp=max(1, tp // recipe.ep))
            self.ep, self.expert_tp = (
                _dimension(self.experts.grid, "ep"),
                _dimension(self.experts.grid, "tp"),
            )


def _grid(device_type: str, *, keep: tuple[str, ...], **sizes: int) -> DeviceMesh:
    """A dimension of one rank would cost a process group for nothing."""
    dims = {name: size for name, size in sizes.items() if size > 1 or name in keep}
    return init_device_mesh(device_type, tuple(dims.values()), mesh_dim_names=tuple(dims))


def _groups(device_type: str, size: int, stride: int) -> DeviceMesh:
    dims = "groups", "group"
    count = dist.get_world_size() // (size * stride)
    return _grid(device_type, keep=dims, groups=count, group=size, inner=stride)[dims]


def _dimension(grid: DeviceMesh, name: str) -> DeviceMesh | None:
    return grid[name] if name in (grid.mesh_dim_names or ()) else None
