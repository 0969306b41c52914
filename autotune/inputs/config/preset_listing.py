"""List the presets of the config groups, as `autotune presets` does."""

from dataclasses import dataclass
from pathlib import Path

from autotune.inputs.config.plugin_files import available_plugins
from autotune.inputs.config.presets import find_presets
from autotune.schema.errors import BadInput, suggest
from autotune.schema.tabular import Tabular

TECHNIQUES = "recipe.technique"


@dataclass(frozen=True)
class PresetListing(Tabular):
    """The result of `autotune presets`."""

    groups: dict[str, dict[str, str]]
    """Each preset's description, by its group and then by its name."""

    def to_json(self) -> dict[str, dict[str, str]]:
        """Return what `presets --json` prints."""
        return self.groups


def list_presets(group: str | None, config_dir: Path | None) -> PresetListing:
    """Return the presets of one group, or else of all. Plug-ins are listed as a group too."""
    presets = find_presets(config_dir)
    if group in ("technique", TECHNIQUES) and group not in presets:
        return PresetListing({TECHNIQUES: available_plugins(config_dir)})
    if group and group not in presets:
        raise BadInput(f"{group} is not a config group. {suggest(group, presets)}")
    groups = {}
    for listed in [group] if group else presets:
        groups[listed] = {name: preset.description for name, preset in presets[listed].items()}
    if not group and (plugins := available_plugins(config_dir)):
        groups[TECHNIQUES] = plugins
    return PresetListing(groups)
