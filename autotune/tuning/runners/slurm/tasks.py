"""Say where a job starts the user's command, and tell its launcher where the ranks meet."""

import re
import shlex
from pathlib import Path
from typing import Literal

from autotune.frameworks.launch import Shell
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.launchers import use_port
from autotune.inputs.commands.shell_script import is_shell_script
from autotune.inputs.commands.stacks import logging_call
from autotune.inputs.commands.words import PYTHON, UserCommand, flag_values, parse_command
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.launcher import LauncherSettings
from autotune.schema.template import Command
from autotune.tuning.runners.hook.files import TRIAL_VARIABLE
from autotune.tuning.runners.hook.watcher import watcher_functions

Tasks = Literal["node", "device", "once"]

NODE_RANK, MASTER_ADDR = Shell('"$NODE_RANK"'), Shell('"$MASTER_ADDR"')
SRUN_CALL = re.compile(r"^[^#\n]*\bsrun\s", re.MULTILINE)
TASK_OPTIONS = ("--ntasks", "-n", "--ntasks-per-node", "--tasks-per-node", "--ntasks-per-gpu")
TASKS_DIRECTIVE = re.compile(r"^#SBATCH\s.*?--n?tasks-per-node[=\s]+(\d+)", re.MULTILINE)
OWN_RENDEZVOUS_FLAGS = (
    *("--standalone", "--rdzv-backend", "--rdzv-endpoint", "--rdzv-id"),
    *("--node-rank", "--master-addr", "--local-addr"),
)


def tasks_of(command: Command, settings: LauncherSettings, cluster: Cluster) -> Tasks:
    """Return how often a job starts the command. Raise BadInput if no job could run it."""
    parsed = _parsed(command)
    program = Path(command.words[0]).name
    # Megatron-LM and torchtitan start no ranks of their own. Another script on one node may.
    is_one_rank = not parsed.launcher and _is_python(parsed) and logging_call(parsed) is not None
    if program in ("sbatch", "salloc") or (program == "srun" and (parsed.launcher or is_one_rank)):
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
    elif program == "srun" or SRUN_CALL.search(_scripts_of(command)):
        tasks = "once"
    elif is_one_rank or (_is_python(parsed) and not parsed.launcher and cluster.nodes > 1):
        tasks = "device"
    else:
        tasks = "node"
    if tasks == "once" and (settings.container_image or settings.srun):
        raise BadInput(
            "The command calls srun itself, so launcher.srun and launcher.container_image would "
            "have no effect. Give those options to its own srun, or set launcher.tasks=node."
        )
    _check_task_count(command, settings, tasks)
    return tasks


def _check_task_count(command: Command, settings: LauncherSettings, tasks: Tasks) -> None:
    """Raise BadInput if the job would have other ranks than those that its figures are for."""
    for name in ("sbatch", "srun"):
        if tasks != "once" and (option := settings.option_among(name, *TASK_OPTIONS)):
            raise BadInput(
                f"launcher.{name} has {option}, but the command is started on each {tasks}. "
                "Leave it out. launcher.tasks=node or launcher.tasks=device chooses between those."
            )
    directive = TASKS_DIRECTIVE.search(_scripts_of(command))
    is_stated = settings.option_among("sbatch", *TASK_OPTIONS)
    if tasks == "once" and directive and int(directive[1]) > 1 and not is_stated:
        raise BadInput(
            f"The script's srun counts on `{directive[0]}`, and its #SBATCH lines are not read. "
            f"Add launcher.sbatch=--ntasks-per-node={directive[1]}."
        )


def task_script(
    command: Command,
    tasks: Tasks,
    cluster: Cluster,
    port: int,
    began: Path,
    *,
    needs_hook: bool = False,
) -> str:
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
    words = " ".join(map(_quoted, draft.command.words[len(draft.command.variables) :]))
    if TRIAL_VARIABLE in command.environment:
        lines.append(watcher_functions(began.parent, needs_hook=needs_hook))
        lines.append(f"watched {words} || exit")
    else:
        lines.append(f"exec {words}")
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


def _is_python(command: UserCommand) -> bool:
    """Return whether a Python starts the program, perhaps after words such as `env A=1`."""
    words = (*command.start, command.program)
    return any(PYTHON.fullmatch(Path(word).name) for word in words)


def _scripts_of(command: Command) -> str:
    """Return the text of the shell scripts that the command names."""
    scripts = filter(is_shell_script, map(Path, command.words))
    return "\n".join(path.read_text(errors="replace") for path in scripts)


def _quoted(word: str) -> str:
    return word if isinstance(word, Shell) else shlex.quote(word)
