"""Convert a user's values to the types of a dataclass, or say what is wrong with them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError

from autotune.inputs.config.maximum import refuse_max
from autotune.inputs.config.spelling import standard_spelling
from autotune.schema.errors import BadInput, nearest

SectionT = TypeVar("SectionT")


def build(kind: type[SectionT], section: str, values: Mapping[str, Any]) -> SectionT:
    """Return the dataclass `kind` with these values. Errors name a value as `section.field`."""
    return kind(**convert_fields(kind, section, values))


def convert_fields(kind: type, section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return each value converted to the type of its field in the dataclass `kind`."""
    types = _field_types(kind)
    return {
        name: convert(f"{section}.{name}", value, types[name]) for name, value in values.items()
    }


def convert(key: str, value: Any, kind: Any) -> Any:
    """Return the value as the type `kind`, or raise BadInput that names the setting `key`.

    A value that is not valid as typed gets a second try in its standard spelling.
    """
    takes_numbers = not {int, float}.isdisjoint({kind, *get_args(kind)})
    if takes_numbers and isinstance(value, bool):  # pydantic would take true for 1
        raise BadInput(f"{key}={str(value).lower()} must be a number.")
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        with suppress(ValidationError):
            return _adapter(kind).validate_python(standard_spelling(key, value))
        refuse_max(key, value)
        shown = "null" if value is None else value
        reason = error.errors()[0]["msg"].replace("Input should", "it should").split(", unable")[0]
        raise BadInput(f"{key}={shown} is not valid: {reason}.") from error


def require_keys(section: str, values: Mapping[str, Any], names: Iterable[str]) -> None:
    """Raise BadInput if any of the named keys is absent or null."""
    missing = [f"{section}.{name}" for name in names if values.get(name) is None]
    if missing:
        raise BadInput(f"{', '.join(missing)} must be set.")


def unknown_key(key: str, known: Iterable[str]) -> BadInput:
    """Return the error for a key that is not one of the `known` dotted keys."""
    meant = _key_meant(key, list(known))
    suggestion = f"Did you mean {meant}?" if meant else "`autotune config` lists every setting."
    return BadInput(f"{key} is not a setting. {suggestion}")


def _key_meant(key: str, known: list[str]) -> str | None:
    """Return the known key that an unknown one was most likely meant to be."""
    section, _, name = key.rpartition(".")
    in_any_section = {}
    in_same_section = {}
    for known_key in known:
        known_section, _, known_name = known_key.rpartition(".")
        in_any_section[known_name] = known_key
        if known_section == section:
            in_same_section[known_name] = known_key

    # The right name in the wrong section is a likelier mistake than a misspelt name.
    if name in in_any_section:
        return in_any_section[name]
    for keys_by_name in (in_same_section, in_any_section):
        if similar_name := nearest(name, keys_by_name):
            return keys_by_name[similar_name]
    return None if in_same_section else nearest(key, known)


@cache
def _field_types(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config={"coerce_numbers_to_str": True})
