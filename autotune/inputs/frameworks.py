"""Framework profiles, by any of their names."""

from typing import Any

from autotune.inputs.axes import recipe_value
from autotune.inputs.files import read_mapping
from autotune.inputs.presets import Presets
from autotune.inputs.typed import build
from autotune.schema.framework import Framework


def profile_name(name: str, presets: Presets) -> str | None:
    """The preset that has this name or alias."""
    name, profiles = name.lower().replace("_", "-"), presets["framework"]
    if name in profiles:
        return name
    return next((key for key, preset in profiles.items() if name in read_mapping(preset.path).get("aliases", ())), None)


def named_framework(name: str, presets: Presets) -> Framework | None:
    profile = profile_name(name, presets)
    return build_framework(read_mapping(presets["framework"][profile].path)) if profile else None


def build_framework(section: dict[str, Any]) -> Framework:
    framework = build(Framework, "framework", section)
    for field, value in framework.usual.items():
        recipe_value(field, value)
    for choices in (framework.choices, *framework.needs.values()):
        for field, values in choices.items():
            for value in values:
                recipe_value(field, value)
    return framework
