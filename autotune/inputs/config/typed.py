"""Turn one section of a config into its dataclass, or say what is wrong with it."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError

from autotune.inputs.config.spelling import respelled
from autotune.schema.errors import BadInput, nearest
from autotune.schema.units import GIB, MIB, TIB

Section = TypeVar("Section")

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


def unknown_key(key: str, known: Iterable[str]) -> BadInput:
    """`known` holds dotted keys. The right name in the wrong section is a likelier slip than a near spelling."""
    known = list(known)
    section, _, name = key.rpartition(".")
    names = {candidate.rpartition(".")[2]: candidate for candidate in known}
    siblings = {
        short: full
        for full in known
        for parent, _, short in [full.rpartition(".")]
        if parent == section
    }
    match = (
        names.get(name)
        or siblings.get(nearest(name, siblings) or "")
        or names.get(nearest(name, names) or "")
        or (None if siblings else nearest(key, known))
    )
    way_out = f"Did you mean {match}?" if match else "`autotune config` lists every setting."
    return BadInput(f"{key} is not a setting. {way_out}")


@cache
def _field_types(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config={"coerce_numbers_to_str": True})


def convert(key: str, value: Any, kind: Any) -> Any:
    # Pydantic would take true for 1.
    if isinstance(value, bool) and {kind, *get_args(kind)} & {int, float}:
        raise BadInput(f"{key}={str(value).lower()} must be a number.")
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        with suppress(ValidationError):
            return _adapter(kind).validate_python(respelled(key, value))
        reason = error.errors()[0]["msg"].replace("Input should", "it should").split(", unable")[0]
        raise BadInput(
            f"{key}={'null' if value is None else value} is not valid: {reason}."
        ) from error


def convert_fields(kind: type, section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: convert(f"{section}.{name}", value, _field_types(kind)[name])
        for name, value in values.items()
    }


def require_keys(section: str, values: Mapping[str, Any], names: Iterable[str]) -> None:
    if missing := [f"{section}.{name}" for name in names if values.get(name) is None]:
        raise BadInput(f"{', '.join(missing)} must be set.")


def build(kind: type[Section], section: str, values: Mapping[str, Any]) -> Section:
    return kind(**convert_fields(kind, section, values))


def parse_bytes(key: str, value: Any) -> int:
    units = {unit.lower(): size for unit, size in BYTES_BY_UNIT.items()}
    units |= {
        unit[:2]: size for unit, size in units.items() if "i" in unit
    }  # Kubernetes writes 80Gi
    match = re.fullmatch(r"\s*(-?\d{1,18}(?:\.\d+)?)\s*([a-z]+)\s*", str(value).lower())
    if not match or match[2] not in units:
        raise BadInput(
            f"{key}={value} must be a size with its unit, such as 80GiB, 512MiB or 24GB."
        )
    size_bytes = round(float(match[1]) * units[match[2]])
    if size_bytes <= 0:
        raise BadInput(f"{key}={value} must be greater than 0.")
    return size_bytes


def exact_size(size_bytes: int) -> str:
    """The text that parse_bytes reads back to the same number, in the largest unit that allows it."""
    return next(
        f"{size_bytes // size}{unit}"
        for unit, size in BYTES_BY_UNIT.items()
        if size_bytes % size == 0
    )
