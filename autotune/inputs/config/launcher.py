"""Read the `launcher` section, and check that the other sections suit a queue."""

import os
import re
from typing import Any

from autotune.inputs.config.cluster_names import cluster_called
from autotune.inputs.config.clusters import is_local
from autotune.inputs.config.presets import Presets
from autotune.inputs.config.typed import build
from autotune.inputs.machine.partition import partition_gpus
from autotune.schema.errors import BadInput
from autotune.schema.launcher import LauncherSettings
from autotune.schema.request import RaySettings
from autotune.schema.trainer import TrainerSettings

PARTITION_OPTION = re.compile(r"(?:^| )(?:--partition[= ]|-p ?)(\S+)")


def build_launcher(
    section: dict[str, Any], ray: RaySettings, trainer: TrainerSettings
) -> LauncherSettings:
    """Return the launcher's settings. In a file, `setup` may be a list of lines."""
    if isinstance(section.get("setup"), list):
        section = section | {"setup": "\n".join(map(str, section["setup"]))}
    launcher = build(LauncherSettings, "launcher", section)
    if not launcher.is_queued:
        return launcher
    if ray.address:
        raise BadInput("launcher=slurm and ray.address both say where trials run. Leave one out.")
    if trainer.kind == "slice" or trainer.screen:
        setting = "trainer.screen=true" if trainer.screen else "trainer=slice"
        raise BadInput(
            f"launcher=slurm runs full trials, and {setting} times slices. Leave it out, or run "
            "the sweep without launcher=, inside an allocation of one GPU."
        )
    return launcher


def queue_cluster_section(
    section: dict[str, Any], launcher: LauncherSettings, presets: Presets
) -> tuple[dict[str, Any], list[str]]:
    """Return the jobs' `cluster` section, which takes nothing from this machine, and notes."""
    if section.get("pools"):
        raise BadInput(
            "launcher=slurm asks for nodes of one kind, and this cluster has several pools. Name "
            "one of them, or start Ray in a heterogeneous job and use ray.address=."
        )
    if is_local(section):
        return _with_the_partitions_gpus(section, launcher, presets)
    if section.get("platform") != "cpu":
        return section, []
    if section.get("memory") is None:
        raise BadInput(
            "launcher=slurm on CPUs needs cluster.memory, the memory of one rank, such as 4GiB."
        )
    return section | {"formats": section.get("formats") or ["fp32"]}, []


def _with_the_partitions_gpus(
    section: dict[str, Any], launcher: LauncherSettings, presets: Presets
) -> tuple[dict[str, Any], list[str]]:
    partition = _partition_of(launcher)
    nodes = partition_gpus(partition)
    where = f"partition {partition}" if partition else "the default partition"
    listed = f"Slurm lists {' or '.join(map(str, nodes)) or 'no'} GPUs on a node of {where}"
    device = cluster_called(nodes[0].kind, presets) if len(nodes) == 1 and nodes[0].kind else None
    if device is None:
        raise BadInput(
            f"With launcher=slurm, this machine cannot stand for the cluster, and {listed}. "
            "Name their kind, as in cluster=h100 cluster.devices=16. `autotune presets cluster` "
            "lists the kinds."
        )
    per_node = nodes[0].per_node
    stated = {key: value for key, value in section.items() if value is not None}
    found = {"devices": per_node, "devices_per_node": per_node} | stated | {"device": device}
    return found, [f"{listed}, so this takes cluster={device}."]


def _partition_of(launcher: LauncherSettings) -> str | None:
    """Return the partition that sbatch will choose, or None if that is the cluster's default."""
    among_options: list[str] = PARTITION_OPTION.findall(" ".join(launcher.words("sbatch")))
    if among_options:
        return among_options[-1]
    return launcher.partition or os.environ.get("SBATCH_PARTITION")


def refuse_a_queue(launcher: LauncherSettings, command: str) -> None:
    """Raise BadInput if a command that needs its devices at hand is given a queue."""
    if launcher.is_queued:
        raise BadInput(
            f"Only `autotune sweep` submits jobs. Run `autotune {command}` inside an allocation, "
            "without launcher=slurm, or submit the slurm.sbatch that `autotune export` writes."
        )
