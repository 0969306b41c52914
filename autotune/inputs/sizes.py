"""Read and write sizes with a unit, such as 80GiB."""

import re
from typing import Any

from autotune.schema.errors import BadInput
from autotune.schema.units import GIB, MIB, TIB

BYTES_BY_UNIT = {
    "TiB": TIB,
    "GiB": GIB,
    "MiB": MIB,
    "KiB": 2**10,
    "TB": 10**12,
    "GB": 10**9,
    "MB": 10**6,
    "KB": 10**3,
    "B": 1,
}
BYTES_BY_TYPED_UNIT = {
    **{unit.lower(): size for unit, size in BYTES_BY_UNIT.items()},
    # Kubernetes writes 80Gi.
    **{unit[:2].lower(): size for unit, size in BYTES_BY_UNIT.items() if unit.endswith("iB")},
}


def parse_bytes(key: str, value: Any) -> int:
    """Return the bytes in a size, or raise BadInput that names the setting `key`."""
    match = re.fullmatch(r"\s*(-?\d{1,18}(?:\.\d+)?)\s*([a-z]+)\s*", str(value).lower())
    if not match or match[2] not in BYTES_BY_TYPED_UNIT:
        raise BadInput(
            f"{key}={value} must be a size with its unit, such as 80GiB, 512MiB or 24GB."
        )
    size_bytes = round(float(match[1]) * BYTES_BY_TYPED_UNIT[match[2]])
    if size_bytes <= 0:
        raise BadInput(f"{key}={value} must be greater than 0.")
    return size_bytes


def format_exact_bytes(size_bytes: int) -> str:
    """Return the size in the largest unit that `parse_bytes` reads back to the same number."""
    return next(
        f"{size_bytes // unit_bytes}{unit}"
        for unit, unit_bytes in BYTES_BY_UNIT.items()
        if size_bytes % unit_bytes == 0
    )
