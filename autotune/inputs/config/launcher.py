"""Read the `launcher` section, and check that the other sections suit a queue."""

from typing import Any

from autotune.inputs.config.clusters import is_local
from autotune.inputs.config.typed import build
from autotune.schema.errors import BadInput
from autotune.schema.launcher import LauncherSettings
from autotune.schema.request import RaySettings
from autotune.schema.trainer import TrainerSettings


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


def named_cluster_section(section: dict[str, Any]) -> dict[str, Any]:
    """Return the `cluster` section of a queue's jobs, which takes nothing from this machine."""
    if section.get("pools"):
        raise BadInput(
            "launcher=slurm asks for nodes of one kind, and this cluster has several pools. Name "
            "one of them, or start Ray in a heterogeneous job and use ray.address=."
        )
    if is_local(section):
        raise BadInput(
            "launcher=slurm runs trials on other nodes, so this machine cannot stand for them. "
            "Name their devices, as in cluster=h100 cluster.devices=16."
        )
    if section.get("platform") != "cpu":
        return section
    if section.get("memory") is None:
        raise BadInput(
            "launcher=slurm on CPUs needs cluster.memory, the memory of one rank, such as 4GiB."
        )
    return section | {"formats": section.get("formats") or ["fp32"]}
