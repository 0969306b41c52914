"""The config groups and their presets: ours, and the user's in --config-dir."""

import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from autotune.inputs.files import check_limits
from autotune.inputs.spelling import squashed
from autotune.schema.errors import BadInput

CONF_MODULE = "autotune.conf"
# A user's preset may be older than ours of the same name, and then it wins. List every preset that is added here.
OPEN_NAMES = (
    *("parallelism=all", "experiment=smoke"),
    *("trainer=auto", "trainer=slice", "trainer=trace", "trainer=command"),
)


@dataclass(frozen=True)
class Preset:
    path: Path

    @property
    def description(self) -> str:
        """The file's first comment."""
        lines = self.path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        return next((line[1:].strip() for line in lines if line.startswith("#") and "@package" not in line), "")


Presets = dict[str, dict[str, Preset]]
"""By group, then by name."""


def find_presets(config_dir: Path | None = None) -> Presets:
    if config_dir is not None and not config_dir.is_dir():
        raise BadInput(f"--config-dir {config_dir} is not a folder.")
    presets: Presets = {}
    for root in filter(None, [Path(str(files(CONF_MODULE))), config_dir]):
        for path in sorted(root.glob("*/*.yaml")):
            group = presets.setdefault(path.parent.name, {})
            may_hide = f"{path.parent.name}={path.stem}" in OPEN_NAMES
            if path.stem in group and not may_hide and not path.samefile(group[path.stem].path):
                raise BadInput(f"{path} has the name of a built-in preset, which would hide it. Rename the file.")
            if root is config_dir:
                check_limits(path)
            group[path.stem] = Preset(path)
    return presets


def preset_called(typed: str, group: dict[str, Preset]) -> str | None:
    """By its name in any spelling, or by the name in a hub id that its description gives."""
    if typed in group:
        return typed
    by_hub_name = {
        squashed(found[1]): name
        for name, preset in group.items()
        if (found := re.search(r"\([\w.-]+/([\w.-]+)\)", preset.description))
    }
    return (by_hub_name | {squashed(name): name for name in group}).get(squashed(typed))
