"""Read a choice such as `cluster=32xh100+64xa100-80gb` as the `cluster` section that it means."""

import re
from pathlib import Path
from typing import Any

from autotune.inputs.config.cluster_names import cluster_called, cluster_suggestion
from autotune.inputs.config.cluster_pools import named_pools
from autotune.inputs.config.earlier_clusters import with_measured_network
from autotune.inputs.config.groups import compose_presets
from autotune.inputs.config.presets import Presets
from autotune.inputs.files import exists, read_mapping, user_path
from autotune.inputs.machine.catalogue import is_instance
from autotune.inputs.suffixes import YAML_SUFFIXES
from autotune.schema.errors import BadInput

COUNTED_PART = re.compile(r"(?P<count>-?\d{1,18}) ?[xX*] ?(?P<name>.+)")
EXAMPLE = "cluster=32xh100+64xa100-80gb"


def has_parts(choice: str) -> bool:
    """Return whether the choice joins several clusters, or counts the devices of one."""
    is_file = exists(user_path(choice))
    return not is_file and ("+" in choice or COUNTED_PART.fullmatch(choice) is not None)


def is_cluster_file(choice: str) -> bool:
    """Return whether the choice is meant as a path, and not as a preset's name."""
    return "/" in choice or choice.endswith(YAML_SUFFIXES)


def file_section(path: str) -> dict[str, Any]:
    """Return the section in a cluster file, which is named after the file unless it says."""
    return {"name": Path(path).stem, **with_measured_network(read_mapping(user_path(path)))}


def parts_section(choice: str, presets: Presets, config_dir: Path | None) -> dict[str, Any]:
    """Return the section with a pool for each part. A single part is a cluster of one kind."""
    parts = [part.strip() for part in choice.split("+")]
    if not all(parts):
        raise BadInput(f"cluster={choice} has an empty part. Write it as in {EXAMPLE}.")
    sections = [_part_section(part, choice, presets, config_dir) for part in parts]
    return sections[0] if len(sections) == 1 else {"pools": named_pools(sections)}


def _part_section(
    part: str, choice: str, presets: Presets, config_dir: Path | None
) -> dict[str, Any]:
    """Return one part's section. Its count is of devices, or of machines for a cloud instance."""
    counted = None if exists(user_path(part)) else COUNTED_PART.fullmatch(part)
    name = counted["name"] if counted else part
    preset = None if is_cluster_file(name) else cluster_called(name, presets)
    if preset:
        section = compose_presets({"cluster": preset}, presets, config_dir)["cluster"]
        if section.get("device") != preset:
            section = {"name": preset} | section
    elif is_cluster_file(name):
        section = file_section(name)
    else:
        raise BadInput(
            f"cluster={choice}: {name} is not a preset. {cluster_suggestion(name, presets)} "
            f"Each part is a count, an x, and a preset or a YAML file, as in {EXAMPLE}."
        )
    if section.get("pools"):
        raise BadInput(
            f"cluster={choice}: {name} has pools of its own, so it cannot be a part. "
            "Name it alone, and list every pool in it."
        )
    if counted is None:
        return dict(section)
    count = int(counted["count"])
    if count < 1:
        raise BadInput(f"cluster={choice}: {part} must count at least 1. Leave that part out.")
    devices_each = section["devices"] if preset and is_instance(preset) else 1
    return {**section, "devices": count * devices_each}
