"""Framework profiles, by any of their names."""

from typing import Any

from autotune.inputs.config.axes import recipe_value
from autotune.inputs.config.presets import Presets, preset_called
from autotune.inputs.config.spelling import squashed
from autotune.inputs.config.typed import build
from autotune.inputs.files import read_mapping
from autotune.schema.framework import Framework


def profile_name(name: str, presets: Presets) -> str | None:
    """The preset that has this name or alias."""
    if profile := preset_called(name, presets["framework"]):
        return profile
    for profile, preset in presets["framework"].items():
        if squashed(name) in (
            squashed(str(alias)) for alias in read_mapping(preset.path).get("aliases", ())
        ):
            return profile
    return None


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
