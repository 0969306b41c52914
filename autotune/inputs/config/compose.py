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
from autotune.inputs.config.frameworks import profile_name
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
from autotune.schema.result import MANIFEST
from autotune.schema.trainer import TrainerSettings

Config = dict[str, Any]

LISTS = ", as do model.* in `autotune sweep`, and cluster= and cluster.devices= in `autotune plan`"
KEYS_OF_LISTS = ("cluster.formats", "framework.aliases", "job.lora_targets", "search.objective")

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


@dataclass(frozen=True)
class Composed:
    config: Config
    notes: list[str]
    typed: frozenset[str] = frozenset()  # the keys on the command line
    is_stored: bool = False  # it is a sweep's own config, which must open whatever it holds


def compose_config(overrides: Overrides, presets: Presets, config_dir: Path | None) -> Composed:
    """Later layers win: the groups, a saved config, a model or cluster from outside, and single keys."""
    groups = dict(overrides.groups)
    notes: list[str] = []
    if overrides.saved and groups:
        group = next(iter(groups))
        raise BadInput(
            f"{group}={groups[group]} cannot be added to {overrides.saved}, which has already chosen its groups. "
            "Override single keys, such as recipe.zero=3 or job.seq_len=512."
        )

    replacements: Config = read_mapping(overrides.saved) if overrides.saved else {}
    # A file may name a preset in place of a section, as in `framework: deepspeed`.
    groups |= {
        name: replacements.pop(name)
        for name in BUILT_IN_GROUPS
        if isinstance(replacements.get(name), str)
    }
    values = overrides.values
    if isinstance(replacements.get("baseline"), str):
        values = {"baseline": replacements.pop("baseline"), **values}
    trainer = replacements.get("trainer")
    if overrides.values.get("trainer.command") or (
        isinstance(trainer, dict) and trainer.get("command")
    ):
        groups.setdefault("trainer", "command")
    if "framework" in groups:
        groups["framework"] = profile_name(groups["framework"], presets) or groups["framework"]
    for group, choice in list(groups.items()):
        if choice in presets[group] or (group, choice) == ("experiment", "null"):
            continue
        del groups[group]
        if group == "model" and ("/" in choice or choice.endswith(".json") or exists(Path(choice))):
            replacements["model"], notes = import_model(choice)
        elif group == "cluster" and ("/" in choice or choice.endswith((".yaml", ".yml"))):
            replacements["cluster"] = {"name": Path(choice).stem, **read_mapping(user_path(choice))}
        elif name := preset_called(choice, presets[group]):
            groups[group] = name
        else:
            raise _unknown_preset(group, choice, presets)

    try:
        config = _compose_groups(groups, config_dir)
    except RecursionError as error:
        raise cycle_error(presets) from error
    if config_dir and groups.keys() & {"model", "cluster"}:
        _check_no_code_is_named(config, groups, config_dir)
    if "model" in groups and isinstance(
        config.get("model"), dict
    ):  # not the name of a preset that it builds on
        config["model"]["name"] = read_mapping(presets["model"][groups["model"]].path).get(
            "name", groups["model"]
        )
    for name, section in replacements.items():
        # Two models' shapes, or two clusters' rates, must never blend.
        blends = (
            name not in ("model", "cluster", "framework")
            and isinstance(config.get(name), dict)
            and isinstance(section, dict)
        )
        config[name] = {**config[name], **section} if blends else section
    _check_keys(config, presets)
    if missing := [name for name in SECTIONS if name not in config]:
        raise BadInput(f"The chosen presets leave the config without a {missing[0]} section.")
    is_stored = overrides.saved is not None and exists(overrides.saved.with_name(MANIFEST))
    return Composed(
        with_values(config, values, presets), notes, frozenset(overrides.values), is_stored
    )


def _check_no_code_is_named(config: Config, groups: dict[str, str], config_dir: Path) -> None:
    """A preset can write to any section. Those of models and clusters get passed around, and must be safe to use."""
    others = {
        group: choice for group, choice in groups.items() if group not in ("model", "cluster")
    }
    without = _compose_groups(others, config_dir)
    for name in ("trainer", "gate"):
        for key, value in config[name].items() if isinstance(config.get(name), dict) else ():
            if str(key).endswith(("entry", "command")) and value != without[name].get(key):
                raise BadInput(
                    f"A model or cluster preset in {config_dir} sets {name}.{key}, which would run code."
                )


def _unknown_preset(group: str, choice: str, presets: Presets) -> BadInput:
    if "," in choice:
        return BadInput(
            f"{group}={choice} names several presets. Name one; only recipe.* fields take lists{LISTS}."
        )
    also = {
        "model": " Or name a config.json, its folder, or a hub id such as openai-community/gpt2.",
        "cluster": " Or name a YAML file.",
        "framework": " For one without a profile, use framework=generic.",
    }
    return BadInput(
        f"{group}={choice} is not a preset. {suggest(choice, presets[group])}{also.get(group, '')}"
    )


def _compose_groups(groups: dict[str, str], config_dir: Path | None) -> Config:
    words = [
        f"{'' if group in BUILT_IN_GROUPS else '+'}{group}={_quoted(choice)}"
        for group, choice in groups.items()
        if choice != "null"
    ]
    if config_dir is None:
        return deepcopy(_compose_packaged_presets(*words))
    return _compose_with_hydra(words, config_dir)


@cache
def _compose_packaged_presets(*words: str) -> Config:
    """Hydra is slow to compose. Unlike the user's presets, ours cannot change while a program runs."""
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
    """Hydra looks beside config.yaml first, so for the user's presets to come before ours that file must lie alone."""
    if config_dir is None:
        with initialize_config_module(CONF_MODULE, version_base="1.3"):
            yield []
        return
    with TemporaryDirectory() as alone:
        shutil.copy(str(files(CONF_MODULE) / "config.yaml"), alone)
        with initialize_config_dir(alone, version_base="1.3"):
            yield [
                f"hydra.searchpath=[{_quoted(f'file://{config_dir.resolve()}')},pkg://{CONF_MODULE}]"
            ]


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"


def _check_keys(config: Config, presets: Presets) -> None:
    for name, section in config.items():
        if name == "out":
            continue
        if name not in (*SECTIONS, "cases"):
            hint = (
                " A preset of recipe fields starts with the line `# @package recipe`."
                if name in presets
                else ""
            )
            raise BadInput(
                f"The config has no section called {name}. {suggest(name, SECTIONS)}{hint}"
            )
        if not isinstance(section, dict):
            raise BadInput(f"{name} must hold keys and their values, not {section}.")
        for key in section if name in SECTIONS else ():
            if f"{name}.{key}" not in KEYS:
                raise unknown_key(f"{name}.{key}", KEYS)


def with_values(config: Config, values: dict[str, Any], presets: Presets) -> Config:
    values = dict(values)
    if "baseline" in values:  # first, so that single fields override it
        fields, job = (
            ({}, {}) if (named := values.pop("baseline")) is None else read_baseline(named)
        )
        config["baseline"] = escaped(fields)
        config["job"] |= {
            key: value for key, value in job.items() if config["job"].get(key) == AUTO
        }
    stated = config["model"].pop("reduced", False)
    if convert("model.reduced", values.pop("model.reduced", stated), bool):  # first too
        config["model"] = reduced(config["model"])
    for key, value in values.items():
        if key.startswith(("recipe.extra.", "baseline.extra.")):
            section, _, name = key.split(".", 2)
            stated = config[section].get("extra")
            config[section]["extra"] = (stated if isinstance(stated, dict) else {}) | {
                name: escaped(value)
            }
            continue
        if key not in KEYS:
            raise unknown_key(key, [*KEYS, *presets])
        if key == "cluster.device":  # alone, it would put one device's name on another's figures
            raise BadInput(
                f"cluster.device cannot be overridden. Use cluster={value}, or a cluster's YAML file."
            )
        section, _, name = key.rpartition(".")
        if (
            isinstance(value, list)
            and section not in ("recipe", "model")
            and key not in KEYS_OF_LISTS
        ):
            raise BadInput(
                f"{key} takes one value, not the list {','.join(map(str, value))}: only recipe.* fields take "
                f"lists{LISTS}. Write a number without commas."
            )
        if (
            isinstance(value, list) and section == "model"
        ):  # the first is the baseline's: the model's own, if listed
            value = sorted(value, key=lambda each: each != config["model"].get(name))
        (config[section] if section else config)[name] = (
            escaped(value) if key in VERBATIM_KEYS else value
        )
    try:
        resolved = OmegaConf.to_container(
            OmegaConf.create(config), resolve=True, throw_on_missing=True
        )
    except OmegaConfBaseException as error:
        raise BadInput(
            f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}."
        ) from error
    assert isinstance(resolved, dict)
    return {str(name): section for name, section in resolved.items()}


def escaped(value: Any) -> Any:
    """Keep OmegaConf from reading ${...} in a path or a name."""
    if isinstance(value, tuple | list):
        return type(value)(map(escaped, value))
    if isinstance(value, dict):
        return {key: escaped(each) for key, each in value.items()}
    # Backslashes are themselves read only just before it.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
