"""Say which file a refused setting came from."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import yaml

from autotune.inputs.config.overrides import Overrides
from autotune.inputs.files import line_of, read_mapping, user_path
from autotune.schema.errors import BadInput


@contextmanager
def naming_files(overrides: Overrides) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        setting = re.match(r"(?:In the baseline: )?(\w+)\.(\w+)[ =]", str(error))
        if setting and ".".join(setting.groups()) not in overrides.values:
            with suppress(OSError, ValueError, yaml.YAMLError):
                if origin := _origin(overrides, setting[1], setting[2]):
                    raise BadInput(f"{origin}: {error}") from error
        raise


def _origin(overrides: Overrides, section: str, key: str) -> str | None:
    if overrides.saved and (line := line_of(overrides.saved, [section, key])):
        return f"{overrides.saved}, line {line}"
    named = (read_mapping(overrides.saved) if overrides.saved else overrides.groups).get(section)
    if section == "baseline":
        named = overrides.values.get(section, named)
    if not isinstance(named, str):
        return None
    if section in ("model", "baseline") and ("/" in named or named.endswith(".json")):
        return named  # under another name, so the line is not known
    if (
        section == "cluster"
        and (path := user_path(named)).is_file()
        and (line := line_of(path, [key]))
    ):
        return f"{named}, line {line}"
    return None
