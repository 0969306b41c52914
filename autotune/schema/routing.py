"""How a stated imbalance spreads the tokens over the experts."""

from functools import lru_cache

EXPERT_TILE = 128  # the rows that a grouped matmul takes at a time
BISECTIONS = 60


@lru_cache(maxsize=64)
def expert_shares(experts: int, imbalance: float) -> tuple[float, ...]:
    """Return each expert's share of the routed tokens.

    The first has `imbalance` times the mean, and the shares fall by a constant ratio. So the busy
    experts are neighbours in every layer, and one rank has them all, which is the worst placement.
    """
    low, high = 0.0, 1.0
    for _ in range(BISECTIONS):
        ratio = (low + high) / 2
        if sum(ratio**index for index in range(experts)) < experts / imbalance:
            low = ratio
        else:
            high = ratio
    loads = [high**index for index in range(experts)]
    total = sum(loads)
    return tuple(load / total for load in loads)


def rank_imbalance(experts: int, imbalance: float | None, ep: int) -> float:
    """Return the load of the busiest of `ep` ranks, over their mean.

    A router that is left to itself counts as balanced.
    """
    if imbalance is None or imbalance == 1 or ep == 1:
        return 1.0
    return ep * sum(expert_shares(experts, imbalance)[: experts // ep])
