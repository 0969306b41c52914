"""Compose the presets that are chosen in the config groups. Hydra stops here."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from autotune.inputs.config.frameworks import own_aliases
from autotune.inputs.config.keys import Config
from autotune.inputs.config.presets import CONF_MODULE, Presets, cycle_error
from autotune.inputs.files import read_mapping
from autotune.schema.errors import BadInput

Groups = dict[str, str]
"""The preset that is chosen in each config group."""

BUILT_IN_GROUPS = (
    "model",
    "cluster",
    "framework",
    "precision",
    "parallelism",
    "memory",
    "search",
    "trainer",
    "launcher",
    "experiment",
)


def compose_presets(groups: Groups, presets: Presets, config_dir: Path | None) -> Config:
    """Return the config that these presets give, before any file or single key changes it."""
    try:
        config = _compose_groups(groups, config_dir)
    except RecursionError as error:
        raise cycle_error(presets) from error
    if config_dir is not None:
        _check_no_code_is_named(config, groups, config_dir)
        _check_no_technique_is_named(config, groups, config_dir)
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
    if config.get("launcher") != without_them.get("launcher"):
        raise BadInput(
            f"A model or cluster preset in {config_dir} sets launcher.*, which would run code. "
            "Move those keys to a preset in the launcher folder."
        )
    for name in ("trainer", "gate"):
        if not isinstance(config.get(name), dict):
            continue
        for key, value in config[name].items():
            if str(key).endswith(("entry", "command")) and value != without_them[name].get(key):
                raise BadInput(
                    f"A model or cluster preset in {config_dir} sets {name}.{key}, "
                    "which would run code."
                )


def _check_no_technique_is_named(config: Config, groups: Groups, config_dir: Path) -> None:
    """Raise `BadInput` if a preset that gets passed around names a plug-in, which a plan runs."""
    others = {
        group: choice
        for group, choice in groups.items()
        if group not in ("model", "cluster", "framework")
    }
    named = _techniques_in(config)
    if others == groups or not any(named):
        return
    if named != _techniques_in(_compose_groups(others, config_dir)):
        raise BadInput(
            f"A model, cluster or framework preset in {config_dir} names a technique, which would "
            "run code. Move that key to a preset in the experiment folder."
        )


def _techniques_in(config: Config) -> list[object]:
    """Return each part of a config that could name a plug-in, also through an interpolation."""
    parts: list[object] = []
    for section in (config.get("recipe"), config.get("baseline")):
        parts.append(section.get("technique") if isinstance(section, dict) else section)
    return [*parts, re.findall(r"technique=\S*|\$\{\S*", str(config.get("cases")))]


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
