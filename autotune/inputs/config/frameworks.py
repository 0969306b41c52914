"""Find a framework's profile by any of its names, and merge it with those that it extends."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from autotune.frameworks import TARGET_NAMES
from autotune.inputs.config.axes import recipe_value
from autotune.inputs.config.presets import SELF, Presets, defaults_of, find_presets, preset_called
from autotune.inputs.config.spelling import squashed
from autotune.inputs.config.typed import build, unknown_key
from autotune.inputs.files import read_mapping
from autotune.schema.errors import BadInput, suggest
from autotune.schema.framework import Framework

Section = dict[str, Any]
"""The `framework` section of a config, or the content of a profile's file."""

FRAMEWORK_KEYS = tuple(f"framework.{field.name}" for field in fields(Framework))
# The keys of the first release, in which all else followed from the name. Never add to them.
FIRST_RELEASE_KEYS = frozenset(
    {
        *("name", "aliases", "choices", "needs", "usual", "stage_split", "tied_pipelines"),
        *("tp_across_nodes", "replicates_kv", "vocab_multiple", "casts_weights"),
        *("keeps_16_bit_gradients", "keeps_gathered_inputs", "fused_elementwise"),
        *("vendor_attention", "in_place_loss", "fused_optimizer", "late_zero1_sum"),
        *("kernel_factor", "traffic_factor", "launch_us", "network_factor", "exposed_share"),
        *("activation_factor", "time_error", "memory_error"),
    }
)
# Each of these profiles' names was an alias of another profile in the first release.
FORMER_PROFILES = {"megatron-bridge": "megatron"}


def profile_name(name: str, presets: Presets) -> str | None:
    """Return the preset that has this as its file's name, its `name` or an alias, if any has."""
    if profile := preset_called(name, presets["framework"]):
        return profile
    for profile, preset in presets["framework"].items():
        stated = read_mapping(preset.path)
        spellings = [stated.get("name", profile), *(stated.get("aliases") or ())]
        if any(squashed(str(spelling)) == squashed(name) for spelling in spellings):
            return profile
    return None


def named_framework(name: str, presets: Presets) -> Framework | None:
    """Return the framework whose profile has this name or alias, or None if no profile has."""
    profile = profile_name(name, presets)
    if profile is None:
        return None
    return build_framework(upgraded_section(_read_profile(profile, presets)))


def build_framework(section: Section) -> Framework:
    """Return the framework that a section describes. The section must extend no profile."""
    for key in section:
        if f"framework.{key}" not in FRAMEWORK_KEYS:
            raise unknown_key(f"framework.{key}", FRAMEWORK_KEYS)
    framework = build(Framework, "framework", section)
    if framework.target is not None and framework.target not in TARGET_NAMES:
        raise BadInput(
            f"framework.target={framework.target} is not a framework that can be exported to. "
            f"{suggest(framework.target, TARGET_NAMES)} For no export, use framework.target=null."
        )
    for field, value in framework.usual.items():
        recipe_value(field, value)
    for choices in (framework.choices, *framework.needs.values()):
        for field, values in choices.items():
            for value in values:
                recipe_value(field, value)
    return framework


def standalone_section(section: Section, presets: Presets) -> Section:
    """Return the section with all that it inherits written out, so that it needs no other file."""
    return upgraded_section(_with_parent(section, presets, descendants=()))


def upgraded_section(section: Section) -> Section:
    """Return a section that was written for the first release in the current keys.

    Such a section has no `target`. Its name chose its export, its limits and its mechanisms, so it
    takes those from the shipped profile of that name. Its other keys keep their meaning.
    """
    if "target" in section:
        return section
    shipped = find_presets()
    name = str(section.get("name"))
    if name not in shipped["framework"]:
        return section | {"target": None}
    profile = _read_profile(name, shipped)
    upgraded = {key: profile[key] for key in profile if key not in FIRST_RELEASE_KEYS} | section
    # That release saved `layers` for the built-in trainer, and balanced its stages by FLOPs.
    if name == "native" and upgraded.get("stage_split", "layers") == "layers":
        upgraded["stage_split"] = "flops"
    return upgraded


def own_aliases(profile: str, presets: Presets) -> Any:
    """Return the aliases in the profile's own file. They are the one key that is not inherited."""
    return read_mapping(presets["framework"][profile].path).get("aliases", [])


def _read_profile(profile: str, presets: Presets, descendants: tuple[str, ...] = ()) -> Section:
    """Return a profile, merged with its ancestors. `descendants` are the profiles that led here."""
    lineage = (*descendants, profile)
    if profile in descendants:
        cycle = " -> ".join(lineage[lineage.index(profile) :])
        raise BadInput(
            f"The profile {presets['framework'][profile].path} extends itself: {cycle}. "
            "Remove one of those links."
        )
    section: Section = {}
    for layer in _layers(profile, presets, lineage):
        section = _merged(section, layer)
    section["aliases"] = own_aliases(profile, presets)
    return _with_parent(section, presets, lineage)


def _layers(profile: str, presets: Presets, lineage: tuple[str, ...]) -> Iterator[Section]:
    """Yield a profile's own keys and the profiles in its `defaults`, as Hydra orders them."""
    preset = presets["framework"][profile]
    stated = read_mapping(preset.path)
    stated.pop("defaults", None)
    for group, name in defaults_of("framework", preset):
        if name == SELF:
            yield stated
        elif group == "framework":
            yield _read_parent(name, presets, lineage)


def _with_parent(section: Section, presets: Presets, descendants: tuple[str, ...]) -> Section:
    """Return the section on top of the profile that its `extends` names."""
    own = dict(section)
    parent = own.pop("extends", None)
    if parent is None:
        return own
    return _merged(upgraded_section(_read_parent(parent, presets, descendants)), own)


def _read_parent(name: object, presets: Presets, descendants: tuple[str, ...]) -> Section:
    profile = profile_name(name, presets) if isinstance(name, str) else None
    if profile is None:
        child = presets["framework"][descendants[-1]].path if descendants else "The framework"
        raise BadInput(
            f"{child} extends {name}, which is not a profile. "
            f"{suggest(str(name), presets['framework'])}"
        )
    return _read_profile(profile, presets, descendants) | {"aliases": []}


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Section:
    """Merge as Hydra does: mappings key by key, while a list replaces a list."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merged(base[key], value)
        else:
            merged[key] = value
    return merged
