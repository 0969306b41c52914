"""Compose groups, files and overrides into one plain config. Hydra stops here."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, fields
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.baseline import read_baseline
from autotune.inputs.config.frameworks import own_aliases, profile_name, standalone_section
from autotune.inputs.config.overrides import VERBATIM_KEYS, Overrides
from autotune.inputs.config.presets import CONF_MODULE, Presets, cycle_error, preset_called
from autotune.inputs.config.reduced import reduced
from autotune.inputs.config.typed import convert, unknown_key
from autotune.inputs.files import exists, read_mapping, user_path
from autotune.inputs.huggingface.models import import_model
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput, suggest
from autotune.schema.framework import Framework
from autotune.schema.gate import GateSettings
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.recipe import Recipe
from autotune.schema.request import PlanSettings, RaySettings, SearchSettings
from autotune.schema.sweep_files import MANIFEST
from autotune.schema.trainer import TrainerSettings

Config = dict[str, Any]
"""A whole config as plain data, by section."""
Groups = dict[str, str]
"""The preset that is chosen in each config group."""

SECTIONS = {
    "model": Model,
    "job": Job,
    "cluster": Cluster,
    "framework": Framework,
    "baseline": Recipe,
    "recipe": Recipe,
    "plan": PlanSettings,
    "search": SearchSettings,
    "trainer": TrainerSettings,
    "gate": GateSettings,
    "ray": RaySettings,
}
# A size is typed with its unit, so its key has none.
KEYS = (
    "out",
    "baseline",
    "model.reduced",
    *(
        f"{name}.{field.name.removesuffix('_bytes')}"
        for name, kind in SECTIONS.items()
        for field in fields(kind)
    ),
)
KEYS_OF_LISTS = ("cluster.formats", "framework.aliases", "job.lora_targets", "search.objective")
BUILT_IN_GROUPS = (
    "model",
    "cluster",
    "framework",
    "precision",
    "parallelism",
    "memory",
    "search",
    "trainer",
    "experiment",
)
# Two models' shapes, or two clusters' rates, must never blend.
REPLACED_WHOLE = ("model", "cluster", "framework")
WHAT_TAKES_LISTS = (
    "only recipe.* fields take lists, as do model.* in `autotune sweep`, "
    "and cluster= and cluster.devices= in `autotune plan`"
)
ALTERNATIVES_TO_A_PRESET = {
    "model": " Or name a config.json, its folder, or a hub id such as openai-community/gpt2.",
    "cluster": " Or name a YAML file.",
    "framework": " For one without a profile, use framework=generic.",
}


@dataclass(frozen=True)
class Composed:
    """This is a composed config, with what is known of where its settings came from."""

    config: Config
    notes: list[str]
    typed: frozenset[str] = frozenset()
    """The keys that were on the command line."""
    is_stored: bool = False
    """It is a sweep's own config, which must open whatever it holds."""


def compose_config(overrides: Overrides, presets: Presets, config_dir: Path | None) -> Composed:
    """Return the config that the overrides give.

    Later layers win: the groups, a saved config, a model or cluster from outside, and single keys.
    """
    saved = _read_saved(overrides)
    values = overrides.values
    if isinstance(saved.get("baseline"), str):
        values = {"baseline": saved.pop("baseline"), **values}
    named_groups = _take_groups(overrides, saved)
    groups, outside_sections, notes = _find_choices(named_groups, presets)

    config = _compose_presets(groups, presets, config_dir)
    for name, section in (saved | outside_sections).items():
        are_mappings = isinstance(config.get(name), dict) and isinstance(section, dict)
        if are_mappings and name not in REPLACED_WHOLE:
            config[name] |= section
        else:
            config[name] = section
    # This comes before the single keys, so that framework.name=mine changes only the label.
    if isinstance(config.get("framework"), dict):
        config["framework"] = standalone_section(config["framework"], presets)
    _check_sections(config, presets)

    return Composed(
        config=with_values(config, values, presets),
        notes=notes,
        typed=frozenset(overrides.values),
        is_stored=overrides.saved is not None and exists(overrides.saved.with_name(MANIFEST)),
    )


def _read_saved(overrides: Overrides) -> Config:
    if overrides.saved is None:
        return {}
    if overrides.groups:
        group, choice = next(iter(overrides.groups.items()))
        raise BadInput(
            f"{group}={choice} cannot be added to {overrides.saved}, which has already chosen its "
            "groups. Override single keys, such as recipe.zero=3 or job.seq_len=512."
        )
    return read_mapping(overrides.saved)


def _take_groups(overrides: Overrides, saved: Config) -> Groups:
    """Return all the groups that the user chose, and remove from `saved` those that it names."""
    groups = dict(overrides.groups)
    for group in BUILT_IN_GROUPS:
        # A file may name a preset in place of a section, as in `framework: deepspeed`.
        if isinstance(saved.get(group), str):
            groups[group] = saved.pop(group)
    trainer = saved.get("trainer")
    saves_a_command = isinstance(trainer, dict) and trainer.get("command")
    if saves_a_command or overrides.values.get("trainer.command"):
        groups.setdefault("trainer", "command")
    return groups


def _find_choices(named: Groups, presets: Presets) -> tuple[Groups, Config, list[str]]:
    """Return the choices that are presets, the sections of those from outside, and notes."""
    groups: Groups = {}
    sections: Config = {}
    notes: list[str] = []
    for group, choice in named.items():
        if choice in presets[group] or (group, choice) == ("experiment", "null"):
            groups[group] = choice
        elif group == "framework" and (profile := profile_name(choice, presets)):
            groups[group] = profile
        elif group == "model" and _is_outside_model(choice):
            sections["model"], notes = import_model(choice)
        elif group == "cluster" and ("/" in choice or choice.endswith((".yaml", ".yml"))):
            sections["cluster"] = {"name": Path(choice).stem, **read_mapping(user_path(choice))}
        elif name := preset_called(choice, presets[group]):
            groups[group] = name
        else:
            raise _unknown_preset(group, choice, presets)
    return groups, sections, notes


def _is_outside_model(choice: str) -> bool:
    return "/" in choice or choice.endswith(".json") or exists(Path(choice))


def _unknown_preset(group: str, choice: str, presets: Presets) -> BadInput:
    if "," in choice:
        return BadInput(f"{group}={choice} names several presets. Name one; {WHAT_TAKES_LISTS}.")
    alternatives = ALTERNATIVES_TO_A_PRESET.get(group, "")
    return BadInput(
        f"{group}={choice} is not a preset. {suggest(choice, presets[group])}{alternatives}"
    )


def _compose_presets(groups: Groups, presets: Presets, config_dir: Path | None) -> Config:
    try:
        config = _compose_groups(groups, config_dir)
    except RecursionError as error:
        raise cycle_error(presets) from error
    if config_dir is not None:
        _check_no_code_is_named(config, groups, config_dir)
    if isinstance(config.get("framework"), dict) and "extends" in config["framework"]:
        _check_only_profiles_extend(groups, presets)

    # Hydra lets a preset inherit every key of those that it builds on, but these two are its own.
    if "model" in groups and isinstance(config.get("model"), dict):
        stated = read_mapping(presets["model"][groups["model"]].path)
        config["model"]["name"] = stated.get("name", groups["model"])
    if "framework" in groups and isinstance(config.get("framework"), dict):
        config["framework"]["aliases"] = own_aliases(groups["framework"], presets)
    return config


def _check_no_code_is_named(config: Config, groups: Groups, config_dir: Path) -> None:
    """Raise `BadInput` if the model's or the cluster's preset sets an entry point or a command.

    A preset can write to any section. These two kinds get passed around, and must be safe to use.
    """
    other_groups = {
        group: choice for group, choice in groups.items() if group not in ("model", "cluster")
    }
    if other_groups == groups:
        return
    without_them = _compose_groups(other_groups, config_dir)
    for name in ("trainer", "gate"):
        if not isinstance(config.get(name), dict):
            continue
        for key, value in config[name].items():
            if str(key).endswith(("entry", "command")) and value != without_them[name].get(key):
                raise BadInput(
                    f"A model or cluster preset in {config_dir} sets {name}.{key}, "
                    "which would run code."
                )


def _check_only_profiles_extend(groups: Groups, presets: Presets) -> None:
    """Raise `BadInput` if a preset of another group, such as an experiment, extends a profile.

    Hydra merges its section with the chosen profile, whose keys would then hide the parent's.
    """
    paths = [presets[group][name].path for group, name in groups.items() if name in presets[group]]
    for path in paths:
        match read_mapping(path):
            case {"framework": {"extends": _}}:
                raise BadInput(
                    f"{path} sets framework.extends, which only a profile or a saved config can. "
                    "Move that section to a file in the framework folder, and choose that."
                )


def _compose_groups(groups: Groups, config_dir: Path | None) -> Config:
    words = []
    for group, choice in groups.items():
        if choice != "null":
            key = group if group in BUILT_IN_GROUPS else f"+{group}"
            words.append(f"{key}={_quoted(choice)}")
    if config_dir is None:
        return deepcopy(_compose_shipped_presets(*words))
    return _compose_with_hydra(words, config_dir)


@cache
def _compose_shipped_presets(*words: str) -> Config:
    """Hydra is slow, and unlike the user's presets, ours cannot change while a program runs."""
    return _compose_with_hydra(list(words), config_dir=None)


def _compose_with_hydra(words: list[str], config_dir: Path | None) -> Config:
    try:
        with _search_path(config_dir) as more_words:
            config = OmegaConf.to_container(compose("config", [*words, *more_words]))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        reason = str(error.__cause__ or error).split("Config search path")[0]
        raise BadInput(f"The presets cannot be composed: {' '.join(reason.split())}") from error
    assert isinstance(config, dict)
    return {str(name): section for name, section in config.items()}


@contextmanager
def _search_path(config_dir: Path | None) -> Iterator[list[str]]:
    """Start Hydra, and yield the overrides that make it look in `config_dir` first.

    Hydra looks beside config.yaml before all else, so a copy of that file must lie alone.
    """
    if config_dir is None:
        with initialize_config_module(CONF_MODULE, version_base="1.3"):
            yield []
        return
    with TemporaryDirectory() as empty_folder:
        shutil.copy(str(files(CONF_MODULE) / "config.yaml"), empty_folder)
        users_presets = _quoted(f"file://{config_dir.resolve()}")
        with initialize_config_dir(empty_folder, version_base="1.3"):
            yield [f"hydra.searchpath=[{users_presets},pkg://{CONF_MODULE}]"]


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"


def _check_sections(config: Config, presets: Presets) -> None:
    """Raise `BadInput` if a section is missing, or a section or a key is unknown."""
    for name, section in config.items():
        if name == "out":
            continue
        if name not in (*SECTIONS, "cases"):
            message = f"The config has no section called {name}. {suggest(name, SECTIONS)}"
            if name in presets:
                message += " A preset of recipe fields starts with the line `# @package recipe`."
            raise BadInput(message)
        if not isinstance(section, dict):
            raise BadInput(f"{name} must hold keys and their values, not {section}.")
        if name == "cases":  # Its keys are the user's own names.
            continue
        for key in section:
            if f"{name}.{key}" not in KEYS:
                raise unknown_key(f"{name}.{key}", KEYS)
    for name in SECTIONS:
        if name not in config:
            raise BadInput(f"The chosen presets leave the config without a {name} section.")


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
            _check_override(key, value, presets)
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


def _check_override(key: str, value: Any, presets: Presets) -> None:
    if key not in KEYS:
        raise unknown_key(key, [*KEYS, *presets])
    if key == "cluster.device":  # Alone, it would put one device's name on another's figures.
        raise BadInput(
            f"cluster.device cannot be overridden. Use cluster={value}, or a cluster's YAML file."
        )
    takes_a_list = key.startswith(("recipe.", "model.")) or key in KEYS_OF_LISTS
    if isinstance(value, list) and not takes_a_list:
        raise BadInput(
            f"{key} takes one value, not the list {','.join(map(str, value))}: "
            f"{WHAT_TAKES_LISTS}. Write a number without commas."
        )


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
