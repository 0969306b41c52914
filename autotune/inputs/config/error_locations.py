"""Say which file, and which line of it, an invalid setting came from."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import yaml

from autotune.inputs.config.cluster_pools import split_pool_key
from autotune.inputs.config.keys import POOL_PREFIX
from autotune.inputs.config.overrides import Overrides
from autotune.inputs.files import line_of, read_mapping, user_path
from autotune.schema.errors import BadInput

# An error about one setting begins with its key.
LEADING_KEY = re.compile(r"(?:In the baseline: )?(?P<key>cluster\.pools\.[^\s=]+|\w+\.\w+)[ =]")


@contextmanager
def locating_errors(overrides: Overrides) -> Iterator[None]:
    """Put the file and line in front of any BadInput about a setting that came from a file."""
    try:
        yield
    except BadInput as error:
        setting = LEADING_KEY.match(str(error))
        if setting and setting["key"] not in overrides.values:
            with suppress(OSError, ValueError, yaml.YAMLError):
                location = _location_of(setting["key"], overrides)
                if location:
                    raise BadInput(f"{location}: {error}") from error
        raise


def _location_of(key: str, overrides: Overrides) -> str | None:
    section, _, name = key.partition(".")
    path = ["pools", *split_pool_key(key)] if key.startswith(POOL_PREFIX) else [name]
    if overrides.saved:
        line = line_of(overrides.saved, [section, *path])
        if line:
            return f"{overrides.saved}, line {line}"

    source = _source_of(section, overrides)
    if source is None:
        return None
    if section in ("model", "baseline") and ("/" in source or source.endswith(".json")):
        return source  # the file has its own name for the setting, so the line is not known
    if section == "cluster" and user_path(source).is_file():
        line = line_of(user_path(source), path)
        if line:
            return f"{source}, line {line}"
    return None


def _source_of(section: str, overrides: Overrides) -> str | None:
    """Return the preset, file or hub id that the user named in place of a whole section."""
    choices = read_mapping(overrides.saved) if overrides.saved else overrides.groups
    source = choices.get(section)
    if section == "baseline":
        source = overrides.values.get("baseline", source)
    return source if isinstance(source, str) else None
