"""Write a run's batch script, and the options with which it is submitted."""

import math
import shlex
from pathlib import Path
from typing import NamedTuple

from autotune.frameworks.sbatch import segment_nodes
from autotune.schema.cluster import Cluster
from autotune.schema.launcher import LauncherSettings
from autotune.tuning.runners.command.pool import LOG
from autotune.tuning.runners.hook.files import REPORTS
from autotune.tuning.runners.slurm.tasks import TASK_OPTIONS, Tasks

BATCH_SCRIPT, TASK_SCRIPT = "job.sbatch", "task.sh"
WHOLE_NODE_GPUS = 8
CPUS_PER_GPU = 4
GPU_OPTIONS = ("--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task")
CPU_OPTIONS = ("--cpus-per-task", "-c", "--cpus-per-gpu")
MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")


class Marks(NamedTuple):
    """These are the files in which a job tells how far it has come."""

    started: Path
    """It holds the job's id and the time."""
    began: Path
    """It is there once the set-up and srun have worked, and the command itself begins."""
    ended: Path
    """It holds the exit status, the time, whether the command began, and its output's sizes."""


def marks_of(folder: Path, name: str) -> Marks:
    """Return the marks of the job of this name, in its run's folder."""
    return Marks(*(folder / f"{name}.{mark}" for mark in Marks._fields))


def sbatch_options(
    settings: LauncherSettings,
    cluster: Cluster,
    tasks: Tasks,
    *,
    name: str,
    folder: Path,
    timeout_s: float,
) -> tuple[str, ...]:
    """Return the job's options. They are words of a command line, where no text needs escaping."""
    site = {key: getattr(settings, key) for key in ("partition", "account", "qos", "constraint")}
    # The driver ends the run at its deadline. Slurm's limit is for a driver that has gone.
    minutes = math.ceil(min(max(0, timeout_s) + 60, settings.time_limit_s or math.inf) / 60)
    return (
        *(f"--{key}={value}" for key, value in site.items() if value),
        *_resources(settings, cluster, tasks),
        f"--time={minutes}",
        *settings.words("sbatch"),
        f"--job-name={name}",
        f"--output={_as_file_pattern(folder.absolute() / LOG)}",
        "--open-mode=append",
        "--no-requeue",  # A second start would mix its steps with those of the first.
    )


def batch_script(
    settings: LauncherSettings, tasks: Tasks, name: str, folder: Path, sweep: Path
) -> str:
    """Return the script that Slurm runs on the job's first node."""
    folder = folder.absolute()
    started, began, ended = (shlex.quote(str(path)) for path in marks_of(folder, name))
    start = shlex.join([*settings.words("prefix"), "bash", str(folder / TASK_SCRIPT)])
    if tasks != "once":
        cpus = '--cpus-per-task="$((SLURM_CPUS_ON_NODE / ${SLURM_NTASKS_PER_NODE:-1}))"'
        options = shlex.join([*_container_options(settings, sweep), *settings.words("srun")])
        start = f"srun --kill-on-bad-exit --export=ALL {cpus} {options} \\\n  {start}"
    return f"""\
#!/usr/bin/env bash
# Written by autotune. Its sbatch options are in job.json.

# If this was submitted twice, because an answer of sbatch was lost, only the first runs.
(set -o noclobber; echo "$SLURM_JOB_ID $(date +%s.%N)" >{started}) || exit 1

autotune_note_the_end() {{
  local status=$? began=no
  set +eu
  trap '' TERM
  cd {shlex.quote(str(folder))}
  [ -e {began} ] && began=yes
  {{
    echo "$status $(date +%s.%N) $began"
    stat --format='%s %n' {LOG} {REPORTS}/*.jsonl 2>/dev/null
  }} >{ended}.partial
  mv {ended}.partial {ended}
  exit "$status"
}}
trap autotune_note_the_end EXIT
trap 'exit 143' TERM
set -e

cd {shlex.quote(str(Path.cwd()))}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')
export MASTER_ADDR=${{MASTER_ADDR:-$first_node}}
unset NODE_RANK

{settings.setup or ""}

{start}
"""


def _resources(settings: LauncherSettings, cluster: Cluster, tasks: Tasks) -> list[str]:
    """Return the options for nodes, GPUs, CPUs and memory that the user's own do not replace."""
    devices, has_gpus = cluster.devices_on_a_node, cluster.platform != "cpu"
    tasks_per_node = devices if tasks == "device" else 1
    has_own_tasks = settings.option_among("sbatch", *TASK_OPTIONS)
    options = [f"--nodes={cluster.nodes}"]
    if not has_own_tasks:
        options.append(f"--ntasks-per-node={tasks_per_node}")
    if has_gpus and not settings.option_among("sbatch", *GPU_OPTIONS):
        options.append(f"--gres=gpu:{devices}")
    if (nodes := segment_nodes(cluster)) and not settings.option_among("sbatch", "--segment"):
        options.append(f"--segment={nodes}")
    is_exclusive = settings.exclusive
    if is_exclusive is None:
        is_exclusive = has_gpus and (cluster.nodes > 1 or devices >= WHOLE_NODE_GPUS)
    if is_exclusive:
        options.append("--exclusive")
        if not settings.option_among("sbatch", *MEMORY_OPTIONS):
            options.append("--mem=0")
    elif not settings.option_among("sbatch", *CPU_OPTIONS):
        cpus = devices * CPUS_PER_GPU if has_gpus else devices
        if not has_own_tasks:
            options.append(f"--cpus-per-task={cpus // tasks_per_node}")
        elif has_gpus:
            options.append(f"--cpus-per-gpu={CPUS_PER_GPU}")
    return options


def _container_options(settings: LauncherSettings, sweep: Path) -> list[str]:
    if not settings.container_image:
        return []
    here, sweep = Path.cwd(), sweep.absolute()
    folders = [here] if sweep.is_relative_to(here) else [here, sweep]
    mounts = [*(f"{folder}:{folder}" for folder in folders), settings.container_mounts]
    return [
        f"--container-image={settings.container_image}",
        f"--container-mounts={','.join(filter(None, mounts))}",
        f"--container-workdir={here}",
    ]


def _as_file_pattern(path: Path) -> str:
    """Return the path so that Slurm takes it as it is. It fills in no % after any backslash."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")
