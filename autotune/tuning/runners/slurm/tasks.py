"""Say where a job starts the user's command, and tell its launcher where the ranks meet."""

import re
import shlex
from pathlib import Path
from typing import Literal

from autotune.frameworks.launch import Shell
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.launchers import use_port
from autotune.inputs.commands.shell_script import is_shell_script
from autotune.inputs.commands.words import PYTHON, UserCommand, flag_values, parse_command
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.launcher import LauncherSettings
from autotune.schema.template import Command

Tasks = Literal["node", "device", "once"]

NODE_RANK, MASTER_ADDR = Shell('"$NODE_RANK"'), Shell('"$MASTER_ADDR"')
SRUN_CALL = re.compile(r"^[^#\n]*\bsrun\s", re.MULTILINE)
OWN_RENDEZVOUS_FLAGS = (
    *("--standalone", "--rdzv-backend", "--rdzv-endpoint", "--rdzv-id"),
    *("--node-rank", "--master-addr", "--local-addr"),
)


def tasks_of(command: Command, settings: LauncherSettings, cluster: Cluster) -> Tasks:
    """Return how often a job starts the command. Raise BadInput if no job could run it."""
    parsed = _parsed(command)
    program = Path(command.words[0]).name
    if program in ("sbatch", "salloc") or (program == "srun" and parsed.launcher):
        raise BadInput(
            f"launcher=slurm starts the command on its nodes, so leave {program} out of it. "
            "Its options go in launcher.sbatch and launcher.srun."
        )
    if parsed.launcher == "deepspeed" and cluster.nodes > 1:
        raise BadInput(
            f"The deepspeed launcher would reach the job's {cluster.nodes} nodes by ssh. "
            "With launcher=slurm, start the same script with torchrun."
        )
    if settings.tasks != "auto":
        tasks: Tasks = settings.tasks
    elif program == "srun" or any(map(_calls_srun, command.words)):
        tasks = "once"
    elif PYTHON.fullmatch(program) and not parsed.launcher and cluster.nodes > 1:
        tasks = "device"
    else:
        tasks = "node"
    if tasks == "once" and (settings.container_image or settings.srun):
        raise BadInput(
            "The command calls srun itself, so launcher.srun and launcher.container_image would "
            "have no effect. Give those options to its own srun, or set launcher.tasks=node."
        )
    return tasks


def task_script(command: Command, tasks: Tasks, cluster: Cluster, port: int, began: Path) -> str:
    """Return the script that each task runs, inside any container. It first makes `began`."""
    draft = Draft(_parsed(command), began.parent)
    _set_rendezvous(draft, cluster, port)
    variables = {
        "PYTHONUNBUFFERED": "1",
        **_rank_variables(tasks, cluster),
        **command.environment,
        **draft.command.environment,
    }
    lines = ["#!/usr/bin/env bash", "set -e"]
    lines.append(f'if [ "${{SLURM_PROCID:-0}}" = 0 ]; then : >{shlex.quote(str(began))}; fi')
    for name, value in variables.items():
        # The set-up lines and the container may have paths of their own.
        rest = '"${PYTHONPATH:+:$PYTHONPATH}"' if name == "PYTHONPATH" else ""
        lines.append(f"export {name}={_quoted(value)}{rest}")
    words = draft.command.words[len(draft.command.variables) :]
    lines.append("exec " + " ".join(map(_quoted, words)))
    return "\n".join(lines) + "\n"


def _rank_variables(tasks: Tasks, cluster: Cluster) -> dict[str, str]:
    """Return the variables by which a script, or a tool that starts ranks, finds its place."""
    if tasks == "once":
        return {}
    if tasks == "device":
        return {
            "RANK": Shell('"${SLURM_PROCID:?}"'),
            "LOCAL_RANK": Shell('"${SLURM_LOCALID:?}"'),
            "WORLD_SIZE": str(cluster.devices),
            "LOCAL_WORLD_SIZE": str(cluster.devices_on_a_node),
        }
    if cluster.nodes == 1:  # With NNODES, some tools would start torchrun for a single rank.
        return {"NODE_RANK": "0"}
    return {
        "NNODES": str(cluster.nodes),
        "NODE_RANK": Shell('"${SLURM_NODEID:?}"'),
        # These are the defaults of a torchrun inside a script.
        "PET_NODE_RANK": NODE_RANK,
        "PET_MASTER_ADDR": MASTER_ADDR,
    }


def _set_rendezvous(draft: Draft, cluster: Cluster, port: int) -> None:
    """Put the job's own address, port and node ranks in place of any that the command names."""
    launcher = draft.command.launcher
    flags: dict[str, object] = {}
    if launcher == "torchrun":
        for flag in OWN_RENDEZVOUS_FLAGS:
            draft.set_launcher_flag(flag, None)
        flags = {"--nnodes": cluster.nodes, "--node-rank": NODE_RANK, "--master-addr": MASTER_ADDR}
        if "nproc_per_node" not in flag_values(draft.command.launcher_options):
            flags["--nproc-per-node"] = cluster.devices_on_a_node
    elif launcher == "accelerate" and cluster.nodes > 1:
        flags = {
            "--num_machines": cluster.nodes,
            "--num_processes": cluster.devices,
            "--machine_rank": NODE_RANK,
            "--main_process_ip": MASTER_ADDR,
            "--rdzv_backend": "static",
        }
    for flag, value in flags.items():
        draft.set_launcher_flag(flag, None)  # In --flag=value, the value would be quoted.
        draft.set_launcher_flag(flag, value)
    use_port(draft, port)


def _parsed(command: Command) -> UserCommand:
    try:
        return parse_command(command.words)
    except BadInput:  # It names no script, as a template's `python -c` need not.
        return UserCommand(program=command.words[0], arguments=command.words[1:])


def _calls_srun(word: str) -> bool:
    path = Path(word)
    return is_shell_script(path) and bool(SRUN_CALL.search(path.read_text(errors="replace")))


def _quoted(word: str) -> str:
    return word if isinstance(word, Shell) else shlex.quote(word)
