"""Find the hardware that a row of `plan.prices` names, and how many devices it has."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from autotune.inputs.config.cluster_names import cluster_called, cluster_suggestion
from autotune.inputs.config.cluster_parts import file_section
from autotune.inputs.config.clusters import build_cluster, is_local
from autotune.inputs.config.groups import compose_presets
from autotune.inputs.config.presets import Presets
from autotune.inputs.files import exists, read_mapping, user_path
from autotune.inputs.machine.catalogue import PartName, entries_called
from autotune.inputs.suffixes import YAML_SUFFIXES
from autotune.inputs.tables.price_table import COUNT_CELL, PriceRow
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput

TIMES = "[xX*\N{MULTIPLICATION SIGN}]"
COUNTED_NAMES = (
    re.compile(rf"(?P<count>\d{{1,6}}) ?{TIMES} ?(?P<name>.+)"),  # 8x H100
    re.compile(r"(?P<count>\d{1,2}) (?P<name>[A-Za-z].*\d.*)"),  # 8 H100
    re.compile(rf"(?P<name>.+?)(?: {TIMES} ?|:)(?P<count>\d{{1,3}})"),  # H100 x8, H100:8
    re.compile(rf"(?P<name>.+\d){TIMES}(?P<count>\d{{1,2}})"),  # H100x8
    re.compile(rf"(?P<name>.+) \(?(?P<count>\d{{1,2}})(?:{TIMES}| GPUs)\)?"),  # H100 (8x)
    re.compile(r"(?:gpu_|On-demand )(?P<count>\d{1,2})x[_ ](?P<name>.+)"),  # gpu_8x_h100_sxm5
)
FILLER = re.compile(r"\b(gpus?|hgx|tensor core|vram|spot|on-demand)\b|[(),]", re.IGNORECASE)
VRAM_CELL = re.compile(r"(\d{1,5})(?:[.,]\d+)? ?(?:gi?b?\b.*)?", re.IGNORECASE)


class Hardware(NamedTuple):
    """This is what a row rents."""

    written: str
    cluster: str
    """The preset, or the path of the file."""
    devices: int
    machine: str | None
    """The name of the instance or the cluster file, unless the row names only a device."""
    other_readings: tuple[str, ...]


@dataclass(frozen=True)
class HardwareFinder:
    """This looks names up among the presets, and files in the table's `folder`."""

    presets: Presets
    config_dir: Path | None
    folder: Path = Path()

    def of_row(self, row: PriceRow) -> Hardware:
        """Return the hardware of the first name that is known. Raise BadInput if none is."""
        errors = []
        for written in row.names:
            count, name = self._split_count(written)
            try:
                choice, others = self._choice(name, row, count)
            except BadInput as error:
                errors.append(error)
                continue
            cluster = self.cluster(choice)
            is_machine = cluster.device != choice
            devices = _devices(cluster.devices if is_machine else None, count, row.count)
            if row.is_for_a_node and not (is_machine or count or row.count):
                raise BadInput(f"Its price is a node's. Give the node's devices, as in 8x {name}.")
            machine = (cluster.name or choice) if is_machine else None
            return Hardware(written, choice, devices, machine, others)
        # The error for a name that several presets have is the one that offers a choice.
        errors.sort(key=lambda error: "Choose from" not in str(error))
        raise errors[0] if errors else BadInput("It names no device.")

    def names_no_hardware(self, written: str) -> bool:
        """Return whether a cell is only a label, since the catalogue has nothing of that name."""
        _, name = self._split_count(written)
        return not entries_called(FILLER.sub(" ", name))

    def section(self, choice: str) -> dict[str, Any]:
        """Return the `cluster` section of a preset or a file. Hydra is slow, and seldom needed."""
        if choice not in self.presets["cluster"]:
            return file_section(choice)
        section = read_mapping(self.presets["cluster"][choice].path)
        if "defaults" in section or "device" not in section:
            section = compose_presets({"cluster": choice}, self.presets, self.config_dir)["cluster"]
        return section

    def cluster(self, choice: str) -> Cluster:
        """Return the cluster of a preset or a file, as it stands."""
        section = self.section(choice)
        if section.get("pools"):
            raise BadInput(
                "It mixes devices, so give it its pools' prices and name it in cluster=."
            )
        if is_local(section) or section.get("platform") == "cpu":
            raise BadInput("It is no accelerator to rent. Name a device, such as h100.")
        return build_cluster(section, self.presets, here=False)[0]

    def _split_count(self, written: str) -> tuple[int | None, str]:
        if not exists(self.folder / written):
            for pattern in COUNTED_NAMES:
                if counted := pattern.fullmatch(written):
                    return int(counted["count"]), counted["name"]
        return None, written

    def _choice(self, name: str, row: PriceRow, count: int | None) -> tuple[str, tuple[str, ...]]:
        """Return the preset or the file that a name means, and other presets that it could mean."""
        if name.lower().endswith(YAML_SUFFIXES):
            beside_the_table = self.folder / user_path(name)
            return str(beside_the_table if exists(beside_the_table) else name), ()
        if name not in self.presets["cluster"]:
            name = " ".join(FILLER.sub(" ", name).split())
        if row.form and entries_called(f"{name} {row.form}"):
            name = f"{name} {row.form}"
        preset = cluster_called(name, self.presets)
        is_instance = preset is not None and self.section(preset)["device"] != preset
        if not is_instance and (sized := _with_vram(name, row, count)):
            name = sized
            preset = cluster_called(name, self.presets)
        if preset is None:
            suggestion = cluster_suggestion(name, self.presets)
            raise BadInput(
                suggestion if entries_called(name) else f"{name} is not a preset. {suggestion}"
            )
        if name == preset:
            return preset, ()
        return preset, tuple(entry for entry in entries_called(name) if entry != preset)


def _with_vram(name: str, row: PriceRow, count: int | None) -> str | None:
    """Return the name with the memory in the row's own column, if it has none itself."""
    vram = VRAM_CELL.fullmatch(row.vram)
    if not vram or PartName.of(name).memory_gb or not entries_called(name):
        return None
    in_column = COUNT_CELL.fullmatch(row.count)
    devices = count or (int(in_column[1]) if in_column else 1) or 1
    # Providers give the memory of one device, or that of them all.
    names = [f"{name} {size_gb}GB" for size_gb in (int(vram[1]), int(vram[1]) // devices)]
    return next(filter(entries_called, names), names[0])


def _devices(of_machine: int | None, in_name: int | None, count_cell: str) -> int:
    """Return the devices of a row. A count before an instance's name is of instances."""
    in_column = COUNT_CELL.fullmatch(count_cell)
    if count_cell and not in_column:
        raise BadInput(f"Its count, {count_cell}, is not a whole number.")
    counted = int(in_column[1]) if in_column else None
    if 0 in (in_name, counted):
        raise BadInput("It has no devices.")
    if of_machine is None and in_name is None:
        return counted or 1
    devices = (of_machine or 1) * (in_name or 1)
    if counted not in (None, 1, devices):
        raise BadInput(
            f"Its name means {devices} devices, and its count is {counted}. Make them agree, and "
            "rent several with cluster.devices=."
        )
    return devices
