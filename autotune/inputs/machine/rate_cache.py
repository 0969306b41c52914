"""This machine's calibrated rates, which cluster=local keeps from one command to the next."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from autotune.inputs.machine import host
from autotune.schema.cluster import RATE_ENDINGS, Cluster
from autotune.schema.errors import BadInput

FORMAT = 1


def is_unrated_local(section: Mapping[str, Any]) -> bool:
    """A fit holds only as a whole, so one rate of the user's own leaves all the others to the catalogue."""
    stated = (key for key, value in section.items() if value is not None)
    return str(section.get("device")).lower() == "local" and not any(
        key.endswith(RATE_ENDINGS) for key in stated
    )


def rates_path(cluster: Cluster) -> Path | None:
    """None if the cache is turned off. A home folder may be shared by machines of several kinds."""
    home = os.path.expanduser("~")  # noqa: PTH111 (pathlib's raises for a container's user, who has none)
    usual = Path(os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache") / "autotune"
    if not (folder := os.environ.get("AUTOTUNE_CACHE_DIR", usual)):
        return None
    key = (
        FORMAT,
        cluster.devices,
        cluster.devices_on_a_node,
        cluster.formats,
        host.cpu_name(),
        _torch_version(),
    )
    return (
        Path(folder)
        / f"{cluster.device}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}.json"
    )


def read_cached_rates(cluster: Cluster) -> dict[str, float]:
    """Empty if there are none. A damaged file counts as none, and is written anew."""
    if path := rates_path(cluster):
        with suppress(OSError, ValueError, TypeError, AttributeError, BadInput):
            rates = {key: float(rate) for key, rate in json.loads(path.read_bytes()).items()}
            cluster.with_rates(rates)
            return rates if all(key.endswith(RATE_ENDINGS) for key in rates) else {}
    return {}


def _torch_version() -> str:
    try:
        return version("torch")
    except PackageNotFoundError:
        return ""
