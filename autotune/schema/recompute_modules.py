"""`recipe.recompute_modules` names the parts of a layer that backward works out again."""

from collections.abc import Iterable
from functools import cache
from itertools import combinations
from typing import get_args

from autotune.schema.errors import BadInput, suggest
from autotune.workload.blocks.block import RecomputeModule

RECOMPUTE_MODULES: tuple[RecomputeModule, ...] = get_args(RecomputeModule)


@cache
def recomputed_modules(setting: str | None) -> frozenset[str]:
    """Return the modules in a value of `recipe.recompute_modules`."""
    return frozenset(setting.split("+")) if setting else frozenset()


def modules_of(
    *, latent_attention: object, experts: object, shared_experts: object
) -> tuple[str, ...]:
    """Return the modules of a model that has those of these parts which are true."""
    is_there = {
        "mla_up_proj": latent_attention,
        "moe_act": experts,
        "moe": experts,
        "shared_experts": experts and shared_experts,
    }
    return tuple(name for name in RECOMPUTE_MODULES if is_there.get(name, True))


def joined_modules(names: Iterable[str]) -> str:
    """Return the one way in which these modules are written, or raise BadInput."""
    names = list(names)
    for name in names:
        if name not in RECOMPUTE_MODULES:
            raise BadInput(
                f"recipe.recompute_modules={'+'.join(names)} has no module called "
                f"{name or 'nothing'}. {suggest(name, RECOMPUTE_MODULES)} Join several with +."
            )
    return "+".join(name for name in RECOMPUTE_MODULES if name in names)


@cache
def combinations_of(modules: tuple[str, ...]) -> tuple[str, ...]:
    """Return every value that names some of these modules, the shortest first."""
    counts = range(1, len(modules) + 1)
    return tuple(joined_modules(some) for count in counts for some in combinations(modules, count))
