"""Join pools of unlike devices into one mixed cluster, if they can work together."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import Any

from autotune.schema.cluster import POOL_LINK_FIELDS, Cluster, Fabric
from autotune.schema.errors import BadInput

# The whole cluster has the mean of these over its devices, so that its totals are the pools' sums.
ADDITIVE_FIELDS = (
    *("fp32_tflops", "tf32_tflops", "bf16_tflops", "fp8_tflops", "fp4_tflops"),
    *("power_w", "price_per_device_hour"),
)
# The whole job waits for its worst pool, so it has the worst of these that any pool states.
WORST_OF = {
    "device_hours_per_failure": min,
    "checkpoint_gb_per_s_per_node": min,
    "restart_s": max,
    "checkpoint_s": max,
}
# `recipe.stage_devices` parts the pools' names with these, and a list of values with commas.
RESERVED_IN_NAMES = "/+, "
MAX_POOLS = 8


def join_pools(
    pools: Sequence[Cluster],
    *,
    name: str | None = None,
    pool_link_gbps_per_node: float | None = None,
    pool_link_fabric: Fabric | None = None,
) -> Cluster:
    """Return the mixed cluster of these pools. A pool without a name takes its device's.

    The whole has what every pool offers: the least memory, the formats that all run, and a node
    size that divides each pool's. Its peaks, power and price are means over all the devices, and
    its other figures are those of the slowest pool. An estimate must ask the pools themselves.
    """
    named = tuple(replace(pool, name=pool.name or pool.device) for pool in pools)
    _check_names(named)
    _check_platforms(named)
    slowest = min(named, key=device_flops_per_s)
    figures: dict[str, Any] = {field: _mean(named, field) for field in ADDITIVE_FIELDS}
    for field, worst in WORST_OF.items():
        figures[field] = worst(filter(None, (getattr(pool, field) for pool in named)), default=None)
    figures |= dict.fromkeys(slowest.slowdowns, 1.0)  # Each pool keeps its own.
    return replace(
        slowest,
        device="+".join(dict.fromkeys(pool.device for pool in named)),
        name=name,
        driver_names=(),
        architecture=None,
        compute_capability=None,
        devices=sum(pool.devices for pool in named),
        devices_per_node=gcd(*(pool.devices_on_a_node for pool in named)),
        memory_bytes=min(pool.memory_bytes for pool in named),
        formats=_shared_formats(named),
        blockwise_fp8=all(pool.blockwise_fp8 for pool in named),
        link_domain=None,
        pools=named,
        pool_link_gbps_per_node=pool_link_gbps_per_node,
        pool_link_fabric=pool_link_fabric,
        **figures,
    )


def with_pools(cluster: Cluster, pools: Sequence[Cluster]) -> Cluster:
    """Return the mixed cluster with these pools in place of its own."""
    link: dict[str, Any] = {field: getattr(cluster, field) for field in POOL_LINK_FIELDS}
    return join_pools(pools, name=cluster.name, **link).with_rates(cluster.slowdowns)


def with_settings(cluster: Cluster, **changes: Any) -> Cluster:
    """Return the cluster with these fields changed, in every pool if it is mixed."""
    if not cluster.pools:
        return replace(cluster, **changes)
    return with_pools(cluster, [replace(pool, **changes) for pool in cluster.pools])


def device_flops_per_s(pool: Cluster) -> float:
    """Return the peak of one of the pool's devices in its default precision, or 0 if unknown."""
    return pool.peak_flops_per_s(pool.default_precision) or 0.0


def _mean(pools: Sequence[Cluster], field: str) -> float | None:
    """Return a figure's mean over all the devices, or None if a pool lacks it."""
    if any(getattr(pool, field) is None for pool in pools):
        return None
    total: float = sum(getattr(pool, field) * pool.devices for pool in pools)
    return total / sum(pool.devices for pool in pools)


def _shared_formats(pools: Sequence[Cluster]) -> tuple[Any, ...]:
    shared = [name for name in pools[0].formats if all(name in pool.formats for pool in pools)]
    return tuple(shared) or ("fp32",)


def _check_names(pools: Sequence[Cluster]) -> None:
    if not 2 <= len(pools) <= MAX_POOLS:
        raise BadInput(
            f"cluster.pools has {len(pools)}, and a mixed cluster takes 2 to {MAX_POOLS} pools. "
            "Write a cluster of one kind without pools, and merge pools that are alike."
        )
    names = [str(pool.name) for pool in pools]
    for pool, name in zip(pools, names, strict=True):
        if pool.pools:
            raise BadInput(f"The pool {name} has pools of its own. List them all side by side.")
        if any(character in name for character in RESERVED_IN_NAMES):
            raise BadInput(
                f"A pool cannot be called '{name}': recipe.stage_devices lists the pools' names, "
                "so they hold no slash, plus, comma or space. Rename it."
            )
        if names.count(name) > 1:
            raise BadInput(
                f"Two pools are called {name}. Add up their devices, or give each its own name "
                "under `pools:` in a cluster file."
            )


def _check_platforms(pools: Sequence[Cluster]) -> None:
    first = pools[0]
    for pool in pools:
        if pool.platform != first.platform:
            raise BadInput(
                f"The pools {first.name} ({first.platform}) and {pool.name} ({pool.platform}) "
                "cannot train one job, since all its ranks must use one library for collectives, "
                "such as NCCL or RCCL. Mix devices of one platform, or plan for each pool apart."
            )
