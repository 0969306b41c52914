"""Find the config groups and their presets: the shipped ones, and the user's in --config-dir."""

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
# The entry of a Hydra `defaults` list that stands for the file's own keys.
SELF = "_self_"
# A user's preset of one of these names may be older than ours, and so it wins.
# List every preset here that a release adds, except for a cluster.
REPLACEABLE_PRESETS = (
    "parallelism=all",
    "experiment=smoke",
    "experiment=gpu-demo",
    "model=qwen3-0.6b",
    "trainer=auto",
    "trainer=slice",
    "trainer=trace",
    "trainer=command",
    "launcher=local",
    "launcher=slurm",
    "framework=trl",
    "framework=axolotl",
    "framework=llamafactory",
    "framework=swift",
)
# These are the first release's clusters. A user's preset wins over any that is newer.
FIRST_CLUSTERS = re.compile(
    r"cpu|local|v100|a100-[48]0gb|h100|h100-pcie|h200|g?b[23]00|l40s|rtx(3090|4060|4090)"
    r"|mi(250|300|325|355)x|gaudi[23]|m2-ultra"
)
HUB_ID_IN_BRACKETS = re.compile(r"\([\w.-]+/(?P<name>[\w.-]+)\)")


@dataclass(frozen=True)
class Preset:
    """A preset is a YAML file in a config group's folder, such as model/llama3-8b.yaml."""

    path: Path

    @property
    def description(self) -> str:
        """Return the file's first comment."""
        for line in self.path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
            if line.startswith("#") and "@package" not in line:
                return line[1:].strip()
        return ""


Presets = dict[str, dict[str, Preset]]
"""The presets by their group, and then by their name."""


def find_presets(config_dir: Path | None = None) -> Presets:
    """Return the shipped presets, together with those in `config_dir`."""
    presets: Presets = {}
    for path in sorted(Path(str(files(CONF_MODULE))).glob("*/*.yaml")):
        presets.setdefault(path.parent.name, {})[path.stem] = Preset(path)
    if config_dir is None:
        return presets

    if not config_dir.is_dir():
        raise BadInput(f"--config-dir {config_dir} is not a folder.")
    for path in sorted(config_dir.glob("*/*.yaml")):
        group = presets.setdefault(path.parent.name, {})
        is_taken = path.stem in group and not path.samefile(group[path.stem].path)
        if is_taken and not _is_replaceable(path.parent.name, path.stem):
            raise BadInput(
                f"{path} has the name of a built-in preset, which would hide it. Rename the file."
            )
        check_limits(path)
        group[path.stem] = Preset(path)
    return presets


def _is_replaceable(group: str, name: str) -> bool:
    if group == "cluster":
        return not FIRST_CLUSTERS.fullmatch(name)
    return f"{group}={name}" in REPLACEABLE_PRESETS


def preset_called(typed: str, group: dict[str, Preset]) -> str | None:
    """Return the preset that has this name in any spelling, or None if none has.

    A preset also answers to the name in a hub id that its description gives.
    """
    if typed in group:
        return typed
    by_spelling = {}
    for name, preset in group.items():
        if hub_id := HUB_ID_IN_BRACKETS.search(preset.description):
            by_spelling[squashed(hub_id["name"])] = name
    by_spelling |= {squashed(name): name for name in group}
    return by_spelling.get(squashed(typed))


def defaults_of(group: str, preset: Preset) -> list[tuple[str, str]]:
    """Return the group and name of each entry in a preset's `defaults`, in Hydra's order.

    The preset's own keys are the entry `SELF`, which comes last unless the list places it.
    """
    stated = read_mapping(preset.path).get("defaults")
    entries = []
    if isinstance(stated, list):
        for path in _entry_paths(stated):
            folder, _, name = path.removesuffix(".yaml").rpartition("/")
            entries.append((folder.strip("./") or group, name))
    if (group, SELF) not in entries:
        entries.append((group, SELF))
    return entries


def _entry_paths(defaults: list[object]) -> Iterator[str]:
    """Hydra writes an entry as `name`, `name@package`, `/group/name` or `override /group: name`."""
    for entry in defaults:
        if not isinstance(entry, dict):
            yield str(entry).partition("@")[0]
            continue
        for key, name in entry.items():
            group = str(key).split()[-1].partition("@")[0]
            yield f"{group}/{name}"


def cycle_error(presets: Presets) -> BadInput:
    """Return the error for presets that Hydra followed without end. It names those in the cycle."""
    parents_by_path = {
        preset.path: _parent_paths(group, preset, presets)
        for group in presets
        for preset in presets[group].values()
    }
    try:
        TopologicalSorter(parents_by_path).prepare()
    except CycleError as error:
        paths = [str(path) for path in reversed(error.args[1])]
        return BadInput(
            f"The defaults of {paths[0]} lead back to it: {' -> '.join(paths)}. "
            "A preset cannot build on itself, so remove one of those entries."
        )
    return BadInput(
        "The presets' defaults lead back to one of them. A preset cannot build on itself."
    )


def _parent_paths(group: str, preset: Preset, presets: Presets) -> list[Path]:
    try:
        entries = defaults_of(group, preset)
    except BadInput:  # A broken preset matters only to those who choose it.
        return []
    return [presets[group][name].path for group, name in entries if name in presets.get(group, {})]
