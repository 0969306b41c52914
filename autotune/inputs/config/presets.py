"""The config groups and their presets: ours, and the user's in --config-dir."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from importlib.resources import files
from pathlib import Path

from autotune.inputs.config.spelling import squashed
from autotune.inputs.files import check_limits, read_mapping
from autotune.schema.errors import BadInput

CONF_MODULE = "autotune.conf"
# A user's preset may be older than ours of the same name, and then it wins. List every preset that is added here.
OPEN_NAMES = (
    *("parallelism=all", "experiment=smoke", "experiment=gpu-demo", "model=qwen3-0.6b"),
    *("trainer=auto", "trainer=slice", "trainer=trace", "trainer=command"),
)


@dataclass(frozen=True)
class Preset:
    path: Path

    @property
    def description(self) -> str:
        """The file's first comment."""
        lines = self.path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        return next(
            (line[1:].strip() for line in lines if line.startswith("#") and "@package" not in line),
            "",
        )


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
                raise BadInput(
                    f"{path} has the name of a built-in preset, which would hide it. Rename the file."
                )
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


def cycle_error(presets: Presets) -> BadInput:
    """The error for presets that Hydra followed without end. It names those whose `defaults` lead back to them."""
    builds_on = {
        preset.path: list(_built_on(group, preset, presets))
        for group in presets
        for preset in presets[group].values()
    }
    try:
        TopologicalSorter(builds_on).prepare()
    except CycleError as error:
        paths = [str(path) for path in reversed(error.args[1])]
        return BadInput(
            f"The defaults of {paths[0]} lead back to it: {' -> '.join(paths)}. A preset cannot build on itself, "
            "so remove one of those entries."
        )
    return BadInput(
        "The presets' defaults lead back to one of them. A preset cannot build on itself."
    )


def _built_on(group: str, preset: Preset, presets: Presets) -> Iterator[Path]:
    """The presets in its `defaults`, which Hydra writes as `name`, `name@package`, `/group/name` or `/group: name`."""
    try:
        defaults = read_mapping(preset.path).get("defaults")
    except BadInput:  # another preset's fault, which matters only to those who choose it
        return
    for entry in defaults if isinstance(defaults, list) else []:
        if isinstance(entry, dict):
            paths = [
                f"{str(key).split()[-1].partition('@')[0]}/{name}" for key, name in entry.items()
            ]
        else:
            paths = [str(entry).partition("@")[0]]
        for path in paths:
            folder, _, name = path.removesuffix(".yaml").rpartition("/")
            if listed := presets.get(folder.strip("./") or group, {}).get(name):
                yield listed.path
