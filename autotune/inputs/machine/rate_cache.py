"""Find this machine's calibrated rates, which cluster=local keeps from one command to the next."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.inputs.machine import host
from autotune.inputs.machine.cache import cache_folder, installed_version
from autotune.schema.cluster import RATE_ENDINGS, Cluster
from autotune.schema.errors import BadInput

CACHE_FORMAT = 2


def states_a_rate(section: Mapping[str, Any]) -> bool:
    """Return whether a `cluster` section sets any of the rates that calibration measures."""
    stated = [key for key, value in section.items() if value is not None]
    return "nccl_tests" in stated or any(key.endswith(RATE_ENDINGS) for key in stated)


def rates_path(cluster: Cluster) -> Path | None:
    """Return the file that caches this cluster's rates, or None if the cache is turned off."""
    folder = cache_folder()
    if folder is None:
        return None
    # Machines of several kinds may share a home folder.
    identity = (
        CACHE_FORMAT,
        cluster.devices,
        cluster.devices_on_a_node,
        cluster.formats,
        host.cpu_name(),
        installed_version("torch"),
    )
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return folder / f"{cluster.device}-{digest}.json"


def read_cached_rates(cluster: Cluster) -> dict[str, float]:
    """Return the cached rates, if any. A damaged file counts as none, so it is written anew."""
    path = rates_path(cluster)
    if path is None:
        return {}
    try:
        rates = {key: float(rate) for key, rate in json.loads(path.read_bytes()).items()}
        cluster.with_rates(rates)  # raises for a key or a value that no cluster has
    except (OSError, ValueError, TypeError, AttributeError, BadInput):
        return {}
    return rates if all(key.endswith(RATE_ENDINGS) for key in rates) else {}
