"""Merge the chosen presets, the user's files and the overrides into one config of plain data."""

from dataclasses import dataclass, field
from pathlib import Path

from autotune.inputs.config.cluster_names import cluster_called, cluster_suggestion
from autotune.inputs.config.cluster_parts import (
    file_section,
    has_parts,
    is_cluster_file,
    parts_section,
)
from autotune.inputs.config.cluster_pools import chosen_section
from autotune.inputs.config.frameworks import FORMER_PROFILES, profile_name, standalone_section
from autotune.inputs.config.groups import BUILT_IN_GROUPS, Groups, compose_presets
from autotune.inputs.config.keys import TRUST_KEY, WHAT_TAKES_LISTS, Config, check_sections
from autotune.inputs.config.overrides import Overrides
from autotune.inputs.config.presets import Presets, preset_called
from autotune.inputs.config.stored_plugins import PLUGINS, stored_plugins
from autotune.inputs.config.typed import convert
from autotune.inputs.config.values import escaped, with_values
from autotune.inputs.files import exists, read_mapping
from autotune.inputs.huggingface.models import import_model
from autotune.schema.errors import BadInput, suggest
from autotune.schema.plugin import Plugin
from autotune.schema.sweep_files import MANIFEST

# Two models' shapes, or two clusters' rates, must never blend.
REPLACED_WHOLE = ("model", "cluster", "framework")
ALTERNATIVES_TO_A_PRESET = {
    "model": " Or name a config.json, its folder, or a hub id such as openai-community/gpt2.",
    "cluster": " Or name a YAML file.",
    "framework": " For one without a profile, use framework=generic.",
}


@dataclass(frozen=True)
class Composed:
    """A composed config, with what is known of where its settings came from."""

    config: Config
    notes: list[str]
    typed: frozenset[str] = frozenset()
    """The keys that were on the command line."""
    is_stored: bool = False
    """It is a sweep's own config, which must open whatever it holds."""
    names_framework: bool = True
    """The user chose the framework, in a group, a file or a key."""
    config_dir: Path | None = None
    stored_plugins: dict[str, Plugin] = field(default_factory=dict)
    """The plug-ins that a sweep's config records, by name."""
    trains: bool = False
    """The command trains, and so needs their code."""


def compose_config(overrides: Overrides, presets: Presets, config_dir: Path | None) -> Composed:
    """Return the config that the overrides give.

    Later layers win: the groups, a saved config, a model or cluster from outside, and single keys.
    """
    saved = _read_saved(overrides)
    plugins = {}
    if overrides.saved and PLUGINS in saved:
        plugins = stored_plugins(saved.pop(PLUGINS), overrides.saved)
    values = overrides.values
    if isinstance(saved.get("baseline"), str):
        values = {"baseline": saved.pop("baseline"), **values}
    named_groups = _take_groups(overrides, saved)
    is_trusted = convert(TRUST_KEY, values.get(TRUST_KEY, False), bool)
    groups, outside_sections, notes = _find_choices(named_groups, presets, config_dir, is_trusted)
    if overrides.former_profiles and groups.get("framework") in FORMER_PROFILES:
        groups["framework"] = FORMER_PROFILES[groups["framework"]]

    config = compose_presets(groups, presets, config_dir)
    for name, section in (overrides.found | saved | outside_sections).items():
        are_mappings = isinstance(config.get(name), dict) and isinstance(section, dict)
        if are_mappings and name not in REPLACED_WHOLE:
            config[name] |= section
        else:
            config[name] = section
    # This comes before the single keys, so that framework.name=mine changes only the label.
    if isinstance(config.get("framework"), dict):
        config["framework"] = standalone_section(config["framework"], presets)
    check_sections(config, presets)
    if "model" in outside_sections and not saved.get("job", {}).get("tokenizer"):
        config["job"]["tokenizer"] = escaped(named_groups["model"])
    # A file that gets passed around must be safe to use, so only the user's own word counts.
    if config["model"].get("trust_remote_code"):
        config["model"]["trust_remote_code"] = is_trusted

    config, baseline_notes = with_values(config, values, presets)
    config["cluster"], pool_notes = chosen_section(config["cluster"])
    return Composed(
        config=config,
        notes=[*notes, *baseline_notes, *pool_notes],
        typed=frozenset(overrides.values),
        is_stored=overrides.saved is not None and exists(overrides.saved.with_name(MANIFEST)),
        config_dir=config_dir,
        stored_plugins=plugins,
        trains=overrides.trains,
        names_framework=(
            "framework" in groups | overrides.found | saved or overrides.sets_any("framework.")
        ),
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


def _find_choices(
    named: Groups, presets: Presets, config_dir: Path | None, trust_remote_code: bool
) -> tuple[Groups, Config, list[str]]:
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
            sections["model"], notes = import_model(choice, trust_remote_code=trust_remote_code)
        elif group == "cluster" and has_parts(choice):
            sections["cluster"] = parts_section(choice, presets, config_dir)
        elif group == "cluster" and is_cluster_file(choice):
            sections["cluster"] = file_section(choice)
        elif name := _respelt_preset(group, choice, presets):
            groups[group] = name
        else:
            raise _unknown_preset(group, choice, presets)
    return groups, sections, notes


def _respelt_preset(group: str, choice: str, presets: Presets) -> str | None:
    if group == "cluster":
        return cluster_called(choice, presets)
    return preset_called(choice, presets[group])


def _is_outside_model(choice: str) -> bool:
    return "/" in choice or choice.endswith(".json") or exists(Path(choice))


def _unknown_preset(group: str, choice: str, presets: Presets) -> BadInput:
    if "," in choice:
        return BadInput(f"{group}={choice} names several presets. Name one; {WHAT_TAKES_LISTS}.")
    alternatives = ALTERNATIVES_TO_A_PRESET.get(group, "")
    if group == "cluster":
        suggestion = cluster_suggestion(choice, presets)
    else:
        suggestion = suggest(choice, presets[group])
    return BadInput(f"{group}={choice} is not a preset. {suggestion}{alternatives}")
