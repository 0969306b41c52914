"""Read the `pools` of a `cluster` section, and the overrides of their keys.

A key beside `pools` holds for every pool that does not state it, unless it is of the whole cluster.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Any

from autotune.inputs.config.cluster_checks import check_pool_link
from autotune.inputs.config.keys import KEYS, POOL_PREFIX
from autotune.inputs.config.typed import convert_fields, unknown_key
from autotune.schema.cluster import POOL_FIELDS, POOL_LINK_FIELDS, Cluster
from autotune.schema.errors import BadInput, suggest
from autotune.schema.pools import join_pools

Section = dict[str, Any]

ONLY_POOL = "only_pool"
SLOWDOWNS = tuple(field.name for field in fields(Cluster) if field.name.endswith("_slowdown"))
KEYS_OF_THE_WHOLE = ("name", ONLY_POOL, *POOL_FIELDS, *SLOWDOWNS)
EXAMPLE = "{fast: {device: h100, devices: 32}, slow: {device: a100-80gb, devices: 64}}"


def named_pools(given: Any) -> dict[str, Section]:
    """Return the pools' sections by name, from a mapping or from a list.

    In a list, a pool is called by its `name` or else its device, and namesakes are numbered.
    """
    sections = list(given.values()) if isinstance(given, dict) else given
    if not isinstance(sections, list) or not all(isinstance(pool, dict) for pool in sections):
        raise BadInput(f"cluster.pools must give each pool's keys under its name, as in {EXAMPLE}.")
    if isinstance(given, dict):
        names = [str(name) for name in given]
    else:
        names = _numbered([str(pool.get("name") or pool.get("device", "pool")) for pool in given])
    pools = {}
    for name, section in zip(names, sections, strict=True):
        for key in section:
            _check_pool_key(name, key)
        pools[name] = {key: value for key, value in section.items() if key != "name"}
    return pools


def set_pools(section: Section, given: Any) -> None:
    """Give a section these pools. A total that only restates theirs goes, since they may change."""
    section["pools"] = pools = named_pools(given)
    counts = [pool.get("devices") for pool in pools.values()]
    if section.get("devices") == sum(count for count in counts if isinstance(count, int)):
        del section["devices"]


def _numbered(names: Sequence[str]) -> list[str]:
    """Return the names, with those that repeat told apart as h100-1 and h100-2."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(f"{name}-{seen[name]}" if names.count(name) > 1 else name)
    return distinct


def split_pool_key(key: str) -> tuple[str, str]:
    """Return the pool and the key in cluster.pools.POOL.KEY. A pool's name may have dots."""
    pool, _, name = key.removeprefix(POOL_PREFIX).rpartition(".")
    return pool, name


def pool_with_key(section: Section, key: str) -> Section:
    """Return the section of the pool that an override names, or raise BadInput."""
    pool, name = split_pool_key(key)
    pools: dict[str, Section] = section.get("pools") or {}
    if not pools:
        raise BadInput(
            f"{key} needs a mixed cluster, such as cluster=32xh100+64xa100-80gb. "
            f"On a cluster of one kind, use cluster.{name}."
        )
    if not pool:
        raise BadInput(
            f"{key} must name a pool and one of its keys, "
            f"as {POOL_PREFIX}{next(iter(pools))}.devices does."
        )
    _check_is_a_pool(key, pool, pools)
    _check_pool_key(pool, name)
    if name in ("device", "name"):
        raise BadInput(f"{key} cannot be overridden. Name it in cluster=, or in a cluster's file.")
    return pools[pool]


def clear_in_pools(section: Section, name: str) -> None:
    """Remove a key from every pool, so that the value beside `pools` holds for them all."""
    if name not in (*KEYS_OF_THE_WHOLE, "devices") and isinstance(section.get("pools"), dict):
        for pool in section["pools"].values():
            pool.pop(name, None)


def chosen_section(section: Section) -> tuple[Section, list[str]]:
    """Return the section to build, which is one pool's if `cluster.only_pool` says, and notes."""
    section = dict(section)
    only_pool = section.pop(ONLY_POOL, None)
    pools = _pool_sections(section)
    if only_pool is not None:
        if not pools:
            raise BadInput(f"cluster.{ONLY_POOL}={only_pool} needs a mixed cluster. Leave it out.")
        _check_is_a_pool(f"cluster.{ONLY_POOL}={only_pool}", str(only_pool), pools)
        return _alone(section, pools[str(only_pool)]), []
    if len(pools) > 1:
        return section, []
    notes = [
        f"cluster.{key} changes nothing on a cluster of one kind."
        for key in POOL_LINK_FIELDS
        if section.get(key) is not None
    ]
    if pools:
        return _alone(section, *pools.values()), notes
    return {key: value for key, value in section.items() if key not in POOL_FIELDS}, notes


def build_mixed(
    section: Section, build_pool: Callable[[Section], tuple[Cluster, list[str]]]
) -> tuple[Cluster, list[str]]:
    """Return the mixed cluster whose pools `build_pool` builds, and notes for the user."""
    sections = _pool_sections(section)
    pools, notes = [], []
    for name, pool_section in sections.items():
        try:
            _check_is_not_local(pool_section)
            pool, pool_notes = build_pool(pool_section)
        except BadInput as error:
            raise BadInput(_about_pool(name, str(error))) from error
        pools.append(pool)
        notes += [_about_pool(name, note) for note in pool_notes]

    own = _stated(section, ("name", *POOL_LINK_FIELDS))
    slowdowns = _stated(section, SLOWDOWNS)
    cluster = join_pools(pools, **own).with_rates(slowdowns)
    check_pool_link(cluster)
    if section.get("devices") not in (None, cluster.devices):
        raise BadInput(
            f"cluster.devices={section['devices']} cannot be set on a mixed cluster, which has the "
            f"{cluster.devices} devices of its pools: {cluster.label}. Count them in cluster=, or "
            f"set a pool's own, such as {POOL_PREFIX}{cluster.pool_names[0]}.devices."
        )
    return cluster, [*notes, *_mixed_notes(cluster)]


def _stated(section: Section, keys: Sequence[str]) -> dict[str, Any]:
    values = {key: section[key] for key in keys if section.get(key) is not None}
    return convert_fields(Cluster, "cluster", values)


def _pool_sections(section: Section) -> dict[str, Section]:
    """Return each pool's section, with the keys that the pools share."""
    shared = {
        key: value for key, value in section.items() if key not in (*KEYS_OF_THE_WHOLE, "devices")
    }
    pools = named_pools(section.get("pools") or {})
    return {name: {"device": name} | shared | pool | {"name": name} for name, pool in pools.items()}


def _alone(section: Section, pool: Section) -> Section:
    """Return a pool's section as that of the whole cluster."""
    name = None if pool["name"] == pool["device"] else pool["name"]
    slowdowns = {key: value for key, value in _stated(section, SLOWDOWNS).items() if value != 1}
    devices = {"devices": section["devices"]} if section.get("devices") is not None else {}
    return pool | {"name": name} | slowdowns | devices


def _check_is_a_pool(setting: str, name: str, pools: dict[str, Section]) -> None:
    if name not in pools:
        raise BadInput(f"{setting}: the cluster has no pool called {name}. {suggest(name, pools)}")


def _check_pool_key(pool: str, key: str) -> None:
    if key in (*POOL_FIELDS, ONLY_POOL):
        raise BadInput(f"{POOL_PREFIX}{pool}.{key} is of the whole cluster. Use cluster.{key}.")
    if f"cluster.{key}" not in KEYS:
        own_keys = [name for name in KEYS if name.startswith("cluster.")]
        raise BadInput(_about_pool(pool, str(unknown_key(f"cluster.{key}", own_keys))))


def _check_is_not_local(pool: Section) -> None:
    if str(pool["device"]).lower() == "local":
        raise BadInput("cluster.device=local cannot be a pool's. Name its device, such as h100.")


def _about_pool(name: str, message: str) -> str:
    """Return a message about a cluster's keys as one about the same keys of a pool."""
    return re.sub(r"(?<![\w./])cluster\.(?=[a-z])", lambda _: f"{POOL_PREFIX}{name}.", message)


def _mixed_notes(cluster: Cluster) -> Iterator[str]:
    gbps, fabric = cluster.pool_link
    if cluster.pool_link_gbps_per_node is None:
        yield (
            f"The link between pools is assumed to carry {gbps:g} Gb/s a node, over "
            f"{fabric}. State it with cluster.pool_link_gbps_per_node and cluster.pool_link_fabric."
        )
    elif cluster.pool_link_fabric is None:
        yield (
            f"The link between pools is assumed to be {fabric or 'some kind of RDMA'}. "
            "State it with cluster.pool_link_fabric."
        )
    for precision in {pool.default_precision for pool in cluster.pools} - {*cluster.formats}:
        yield (
            f"All stages train in one precision, and {cluster.lacking(precision)} lacks "
            f"{precision}, so the default is {cluster.default_precision}."
        )
    unpriced = [pool.name for pool in cluster.pools if pool.price_per_device_hour is None]
    if 0 < len(unpriced) < len(cluster.pools):
        yield f"No cost is shown until {POOL_PREFIX}{unpriced[0]}.price_per_device_hour is set too."
