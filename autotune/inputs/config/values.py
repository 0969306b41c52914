"""Set single keys in a config, and resolve its ${...} interpolations."""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from autotune.inputs.config.axes import AUTO, as_list
from autotune.inputs.config.baseline import read_baseline
from autotune.inputs.config.cluster_pools import (
    clear_in_pools,
    pool_with_key,
    set_pools,
    split_pool_key,
)
from autotune.inputs.config.keys import (
    POOL_PREFIX,
    TIER_KEY,
    Config,
    check_nothing_to_compare,
    check_override,
)
from autotune.inputs.config.overrides import VERBATIM_KEYS
from autotune.inputs.config.presets import Presets
from autotune.inputs.config.profiles import reduced_section, runs_transformers_code
from autotune.inputs.config.typed import convert
from autotune.inputs.files import exists, user_path
from autotune.schema.errors import BadInput
from autotune.schema.job import HYPERPARAMETERS, STATED_DROPOUT

ADAPTER_KEYS = ("adapter", "lora_rank", "lora_targets")


def with_values(
    config: Config, values: dict[str, Any], presets: Presets
) -> tuple[Config, tuple[str, ...]]:
    """Set these dotted keys. Return the config with its interpolations resolved, and notes."""
    check_nothing_to_compare(values)
    values = dict(values)
    notes: tuple[str, ...] = ()
    # These two replace whole sections, so they come first and single keys override them.
    if "baseline" in values:
        source = values.pop("baseline")
        notes = _set_baseline(config, source)
        _check_technique_is_named(config, source, values)
    reduced_in_file = config["model"].pop("reduced", False)
    if convert("model.reduced", values.pop("model.reduced", reduced_in_file), bool):
        config["model"] = reduced_section(config["model"])

    cluster = config.get("cluster", {})  # A case has none of its own.
    if pools := values.pop("cluster.pools", cluster.get("pools")):
        set_pools(cluster, pools)
    # One pool's key outranks that of all the pools, wherever it is typed.
    of_pools = {key: values.pop(key) for key in list(values) if key.startswith(POOL_PREFIX)}
    of_tiers = {key: values.pop(key) for key in list(values) if TIER_KEY.fullmatch(key)}

    for key, value in values.items():
        if key.startswith(("recipe.extra.", "baseline.extra.")):
            _set_switch(config, key, value)
        else:
            check_override(key, value, presets)
            _set_value(config, key, value)
    for key, value in of_tiers.items():
        _set_tier_figure(cluster, key, value)
    for key, value in of_pools.items():
        pool = pool_with_key(cluster, key)
        _, name = split_pool_key(key)
        check_override(f"cluster.{name}", value, presets)
        pool[name] = value
    _mark_as_stated(config["job"], [name for name in HYPERPARAMETERS if f"job.{name}" in values])
    if "model.dropout" in values:
        _mark_as_stated(config["job"], [STATED_DROPOUT])
    return _resolved(config), notes


def _mark_as_stated(job: dict[str, Any], names: list[str]) -> None:
    """Add to `job.stated`, which a saved config needs since it holds the defaults too."""
    earlier = as_list(job.get("stated") or [])
    job["stated"] = earlier + [name for name in names if name not in earlier]


def _set_baseline(config: Config, source: str | None) -> tuple[str, ...]:
    """Read the baseline, take the job's settings that are still open from it, and return notes."""
    if source is None:
        config["baseline"] = {}
        return ()
    reading = read_baseline(source)
    left_out = () if runs_transformers_code(config) else reading.trainer_fields
    fields = {name: value for name, value in reading.baseline.items() if name not in left_out}
    config["baseline"] = escaped(fields)
    open_keys = [key for key, value in config["job"].items() if value == AUTO]
    if config["job"].get("adapter") == "none":
        open_keys += ADAPTER_KEYS
    taken = {key: value for key, value in reading.job.items() if key in open_keys}
    config["job"] |= taken
    _mark_as_stated(config["job"], [name for name in HYPERPARAMETERS if name in taken])
    return reading.notes


def _check_technique_is_named(config: Config, source: str | None, values: dict[str, Any]) -> None:
    """Raise BadInput if the baseline's file would run a plug-in that the user has not named."""
    if source is None or not exists(user_path(source)) or "baseline.technique" in values:
        return
    named = as_list(values.get("recipe.technique", config["recipe"].get("technique")))
    for name in as_list(config["baseline"].get("technique")):  # A winner's file may have [null].
        if name is not None and name not in named:
            raise BadInput(
                f"baseline={source} uses the plug-in {name}, which is run only if you name it. "
                f"Add baseline.technique={name}, or baseline.technique=null."
            )


def _set_switch(config: Config, key: str, value: Any) -> None:
    section, _, name = key.split(".", 2)
    switches = config[section].get("extra")
    if not isinstance(switches, dict):
        switches = {}
    config[section]["extra"] = switches | {name: escaped(value)}


def _set_tier_figure(cluster: dict[str, Any], key: str, value: Any) -> None:
    *_, name, figure = key.split(".")
    tiers = cluster.get("host_tiers") or {}
    tier = tiers.get(name, {}) if isinstance(tiers, dict) else None
    if isinstance(tier, dict):  # Any other is refused when the cluster is built.
        cluster["host_tiers"] = tiers | {name: tier | {figure: value}}


def _set_value(config: Config, key: str, value: Any) -> None:
    section_name, _, name = key.rpartition(".")
    section = config[section_name] if section_name else config
    if section_name == "model" and isinstance(value, list):
        # The first value is the baseline's, so the model's own goes first if it is listed.
        value = sorted(value, key=lambda listed: listed != section.get(name))
    if section_name == "cluster":
        clear_in_pools(section, name)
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
