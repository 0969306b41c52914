"""The hidden causes that mislead the prior. Their strengths are assumed."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from autotune.schema.recipe import in_order
from searching.problems import pick
from searching.truth import World

# The chances that a sweep has no hidden cause, one, and two.
CHANCES_BY_COUNT = (0.15, 0.6, 0.25)
SWITCHES = (
    *("sequence_parallel", "tp_overlap", "compile", "fused_norm", "fused_loss"),
    *("attention_kernel", "sync_each_batch", "sharding_backend", "pp_schedule"),
)
# A framework may accept these and then fall back, with a warning at most.
IGNORABLE_SWITCHES = ("sequence_parallel", "tp_overlap", "compile", "fused_norm", "fused_loss")


class Cause(NamedTuple):
    """A cause is one way in which a cluster or a framework is not what its description says."""

    act: Callable[[World, float, Generator], None]
    """It changes the world, given its strength."""
    strengths: tuple[float, float] = (1, 1)
    """The range of its strength, which is drawn evenly on a log scale."""
    applies: Callable[[World], object] = lambda world: True


def _slow_network(world: World, slowdown: float, _: Generator) -> None:
    world.scale("cluster", "nic_share", 1 / slowdown)


def _slow_links(world: World, slowdown: float, _: Generator) -> None:
    world.scale("cluster", "link_gb_per_s", 1 / slowdown)


def _slow_host(world: World, slowdown: float, _: Generator) -> None:
    world.scale("framework", "launch_us", slowdown)


def _slow_attention(world: World, slowdown: float, _: Generator) -> None:
    world.slow_kernels("attention_efficiency", slowdown)


def _slow_matmuls(world: World, slowdown: float, _: Generator) -> None:
    world.slow_kernels("gemm_efficiency", slowdown)


def _unfused_elementwise(world: World, slowdown: float, _: Generator) -> None:
    world.change("framework", fused_elementwise=False)
    world.scale("framework", "traffic_factor", slowdown)


def _unsharded_logits(world: World, _strength: float, _: Generator) -> None:
    world.change("framework", shards_logits=False)


def _fp32_logits(world: World, copies: float, _: Generator) -> None:
    problem, recipes = world.problem, world.recipes
    tokens = recipes.number("micro_batch") * problem.job.seq_len / recipes.number("cp")
    world.last_stage_bytes = copies * 4 * tokens * problem.model.vocab / recipes.number("tp")


def _no_overlap(world: World, _strength: float, _: Generator) -> None:
    world.change("framework", exposed_share=1.0)
    world.force("dp_overlap", False)
    world.force("tp_overlap", False)


def _other_activations(world: World, factor: float, _: Generator) -> None:
    world.scale("framework", "activation_factor", factor)


def _memory_taken(world: World, share: float, _: Generator) -> None:
    world.taken_share = share


def _uneven_experts(world: World, imbalance: float, _: Generator) -> None:
    world.change("job", expert_imbalance=imbalance)


def _surprising_switch(world: World, factor: float, generator: Generator) -> None:
    """Make one value of a switch faster or slower than predicted, and smaller or larger."""
    switch = pick(generator, list(filter(world.varies, SWITCHES)))
    has_it = world.recipes.have(switch, pick(generator, in_order(world.recipes.values_of(switch))))
    world.time_factor[has_it] *= factor ** pick(generator, (-1, 1))
    world.memory_factor[has_it] *= factor ** generator.uniform(-0.5, 0.5)


def _ignored_switch(world: World, _strength: float, generator: Generator) -> None:
    world.force(pick(generator, list(filter(world.varies, IGNORABLE_SWITCHES))), False)


def _uneven_stages(world: World, slowdown: float, _: Generator) -> None:
    """Make a pipeline wait for one slow stage, which matters more the more stages there are."""
    world.time_factor *= slowdown ** (1 - 1 / world.recipes.number("pp"))


def _slow_small_kernels(world: World, slowdown: float, _: Generator) -> None:
    """Slow the kernels of the recipes that give each rank the least work at a time."""
    recipes = world.recipes
    work = recipes.number("micro_batch") / (recipes.number("tp") * recipes.number("cp"))
    for category in ("matmul", "attention", "recompute"):
        world.category_factors[category] *= slowdown ** np.sqrt(np.min(work) / work)


def _thrashing_allocator(world: World, slowdown: float, _: Generator) -> None:
    world.thrashing = slowdown - 1


def _has_several_devices(world: World) -> bool:
    return world.problem.cluster.devices > 1


def _shards_logits(world: World) -> bool:
    return world.problem.framework.shards_logits and world.varies("tp")


CAUSES = {
    # A coefficient or a mechanism of the cost model can express these.
    "slow network": Cause(_slow_network, (2, 10), lambda world: world.problem.cluster.nodes > 1),
    "slow links": Cause(_slow_links, (1.5, 6), _has_several_devices),
    "slow host": Cause(_slow_host, (1.5, 4)),
    "slow attention": Cause(_slow_attention, (1.3, 2.5)),
    "slow matmuls": Cause(_slow_matmuls, (1.1, 1.5)),
    "unfused elementwise": Cause(_unfused_elementwise, (1.3, 2.5)),
    "unsharded logits": Cause(_unsharded_logits, applies=_shards_logits),
    "no overlap": Cause(_no_overlap, applies=_has_several_devices),
    "more activations": Cause(_other_activations, (1.15, 1.6)),
    "fewer activations": Cause(_other_activations, (0.6, 0.87)),
    "memory taken": Cause(_memory_taken, (0.04, 0.2)),
    "uneven experts": Cause(_uneven_experts, (1.3, 2.5), lambda world: world.problem.model.experts),
    # None can express these.
    "fp32 logits": Cause(_fp32_logits, (1, 2)),
    "surprising switch": Cause(
        _surprising_switch, (1.05, 1.25), lambda world: any(map(world.varies, SWITCHES))
    ),
    "ignored switch": Cause(
        _ignored_switch, applies=lambda world: any(map(world.varies, IGNORABLE_SWITCHES))
    ),
    "uneven stages": Cause(_uneven_stages, (1.1, 1.5), lambda world: world.varies("pp")),
    "slow small kernels": Cause(_slow_small_kernels, (1.2, 2)),
    "thrashing allocator": Cause(_thrashing_allocator, (1.1, 1.5)),
}


def hide_causes(world: World, generator: Generator) -> dict[str, float]:
    """Change the world by some causes that apply to it, and return the strength of each."""
    strengths: dict[str, float] = {}
    for _ in range(generator.choice(len(CHANCES_BY_COUNT), p=CHANCES_BY_COUNT)):
        possible = [name for name, cause in CAUSES.items() if cause.applies(world)]
        name = pick(generator, [name for name in possible if name not in strengths])
        weakest, strongest = map(math.log, CAUSES[name].strengths)
        strengths[name] = math.exp(generator.uniform(weakest, strongest))
        CAUSES[name].act(world, strengths[name], generator)
    return strengths
