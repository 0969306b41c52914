"""Set single keys in a config, and resolve its ${...} interpolations."""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.baseline import read_baseline
from autotune.inputs.config.keys import Config, check_override
from autotune.inputs.config.overrides import VERBATIM_KEYS
from autotune.inputs.config.presets import Presets
from autotune.inputs.config.reduced import reduced
from autotune.inputs.config.typed import convert
from autotune.schema.errors import BadInput


def with_values(config: Config, values: dict[str, Any], presets: Presets) -> Config:
    """Set these dotted keys in the config, and return it with its interpolations resolved."""
    values = dict(values)
    # These two replace whole sections, so they come first and single keys override them.
    if "baseline" in values:
        _set_baseline(config, values.pop("baseline"))
    reduced_in_file = config["model"].pop("reduced", False)
    if convert("model.reduced", values.pop("model.reduced", reduced_in_file), bool):
        config["model"] = reduced(config["model"])

    for key, value in values.items():
        if key.startswith(("recipe.extra.", "baseline.extra.")):
            _set_switch(config, key, value)
        else:
            check_override(key, value, presets)
            _set_value(config, key, value)
    return _resolved(config)


def _set_baseline(config: Config, source: str | None) -> None:
    """Read the baseline, and take from its file the job's settings that are still `auto`."""
    if source is None:
        config["baseline"] = {}
        return
    recipe_fields, job = read_baseline(source)
    config["baseline"] = escaped(recipe_fields)
    config["job"] |= {key: value for key, value in job.items() if config["job"].get(key) == AUTO}


def _set_switch(config: Config, key: str, value: Any) -> None:
    section, _, name = key.split(".", 2)
    switches = config[section].get("extra")
    if not isinstance(switches, dict):
        switches = {}
    config[section]["extra"] = switches | {name: escaped(value)}


def _set_value(config: Config, key: str, value: Any) -> None:
    section_name, _, name = key.rpartition(".")
    section = config[section_name] if section_name else config
    if section_name == "model" and isinstance(value, list):
        # The first value is the baseline's, so the model's own goes first if it is listed.
        value = sorted(value, key=lambda listed: listed != section.get(name))
    section[name] = escaped(value) if key in VERBATIM_KEYS else value


def _resolved(config: Config) -> Config:
    try:
        resolved = OmegaConf.to_container(
            OmegaConf.create(config), resolve=True, throw_on_missing=True
        )
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise BadInput(f"{error.full_key} cannot be resolved: {reason}.") from error
    assert isinstance(resolved, dict)
    return {str(name): section for name, section in resolved.items()}


def escaped(value: Any) -> Any:
    """Return the value with every ${...} escaped, so that OmegaConf keeps a path or name as is."""
    if isinstance(value, tuple | list):
        return type(value)(map(escaped, value))
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, str):
        # OmegaConf reads backslashes as escapes only just before ${.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value
