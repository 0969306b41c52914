"""An export's slurm.sbatch runs its launch.sh on every node."""

import shlex
from pathlib import Path

from autotune.frameworks.launch import FIRST_NODE_VARIABLE, LAUNCH, Launch, slug
from autotune.frameworks.nodes import NodeGroup
from autotune.schema.cluster import Cluster
from autotune.schema.problem import Problem

RUN_LAUNCH = f'bash "${{EXPORT_DIR:-$written_to}}/{LAUNCH}" "$@"'


def slurm_script(problem: Problem, launch: Launch, folder: Path) -> str:
    """Return the text of slurm.sbatch. A mixed cluster is a heterogeneous job."""
    groups = launch.node_groups
    if groups:
        directives, start = _heterogeneous_directives(groups), _start_each_group(groups)
        first_nodes = "SLURM_JOB_NODELIST_HET_GROUP_0"
    else:
        directives, first_nodes = _directives(problem.cluster), "SLURM_JOB_NODELIST"
        start = [
            'exec srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_ON_NODE" \\',
            f"  {RUN_LAUNCH}",
        ]
    lines = [
        "#!/usr/bin/env bash",
        f"#SBATCH --job-name={slug(problem.model.name)}",
        *(f"#SBATCH {directive}" for directive in directives),
        f"# It takes the arguments of {LAUNCH}. Give sbatch your account, partition and time.",
        "set -euo pipefail",
        "",
        "# Slurm runs a copy of this file. Set EXPORT_DIR if the folder has moved.",
        f"written_to={shlex.quote(str(folder.absolute()))}",
        f'MASTER_ADDR=$(scontrol show hostnames "${first_nodes}" | sed -n 1p)',
        "export MASTER_ADDR",
        "unset NODE_RANK  # each task takes its own from Slurm",
        *start,
    ]
    return "\n".join(lines) + "\n"


def segment_nodes(cluster: Cluster) -> int | None:
    """Return how many nodes Slurm must keep in each NVLink rack, as the estimate assumes."""
    nodes = cluster.linked_devices // cluster.devices_on_a_node
    return nodes if nodes > 1 else None


def _directives(cluster: Cluster) -> list[str]:
    directives = [f"--nodes={cluster.nodes}", "--ntasks-per-node=1"]
    if cluster.platform == "cpu":
        return [*directives, f"--cpus-per-task={cluster.devices_on_a_node}"]
    directives += [f"--gpus-per-node={cluster.devices_on_a_node}", "--exclusive", "--mem=0"]
    if nodes := segment_nodes(cluster):
        directives.append(f"--segment={nodes}")
    return directives


def _heterogeneous_directives(groups: tuple[NodeGroup, ...]) -> list[str]:
    directives: list[str] = []
    for group in groups:
        if directives:
            directives.append("hetjob")
        directives += _directives(group.cluster)
        directives.append(f"--constraint={slug(str(group.pool.name))}")
    return directives


def _start_each_group(groups: tuple[NodeGroup, ...]) -> list[str]:
    lines = []
    for number, group in enumerate(groups):
        srun = f"srun --het-group={number} --kill-on-bad-exit --cpu-bind=none"
        lines += [f"{FIRST_NODE_VARIABLE}={group.first_node} {srun} \\", f"  {RUN_LAUNCH} &"]
        lines.append("steps+=($!)")
    return [*lines, 'for step in "${steps[@]}"; do wait "$step"; done']
