"""What a target's exporter returns, and the scripts that start it. Whatever the user named is quoted in them."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.schema.cluster import Cluster
from autotune.schema.environment import ALLOCATOR_VARIABLE, ALLOCATOR_VARIABLES
from autotune.schema.problem import Problem

LAUNCH, SLURM = "launch.sh", "slurm.sbatch"
DEFAULT_PORT = 29500
YOURS = "Set your data, tokenizer, learning-rate schedule, weight decay and checkpoints."


class Shell(str):
    """A word of ours that the shell is to expand."""


Line = Sequence[str]
"""The words of one line of a command."""

SCRIPT = Shell('"$script"')
NODE_RANK = Shell('"${NODE_RANK:-${SLURM_NODEID:?set NODE_RANK to the number of this node}}"')
MASTER_ADDR = Shell('"${MASTER_ADDR:?set MASTER_ADDR to the address of node 0}"')
MASTER_PORT = Shell(f'"${{MASTER_PORT:-{DEFAULT_PORT}}}"')


@dataclass(frozen=True, kw_only=True)
class Launch:
    command: list[Line]
    example: str  # of the arguments that the user adds
    files: dict[str, str] = field(default_factory=dict)  # by name
    environment: dict[str, str] = field(default_factory=dict)
    config: str | None = None  # the one of the files that the framework is pointed at
    is_imported: bool = False  # its folder must be on Python's path
    changes: list[str] = field(default_factory=list)  # that the user must make in their script
    warnings: list[str] = field(default_factory=list)

    def arguments(self, folder: Path) -> list[str]:
        """What the script or the module is given, with the files in that folder."""
        words = [word for line in self.command for word in line]
        start = words.index(SCRIPT) + 1 if SCRIPT in words else words.index("-m") + 2
        paths = {beside_the_script(name): str(folder / name) for name in self.files}
        return [paths[word] if isinstance(word, Shell) else word for word in words[start:]]

    def with_flags(self, values: Mapping[str, object]) -> "Launch":
        return replace(self, command=[*self.command, *flags(values)])


def beside_the_script(name: str) -> Shell:
    return Shell(f'"$here/{name}"')


def flags(values: Mapping[str, object]) -> list[Line]:
    """True is a switch. None and False are left out."""
    return [
        [f"--{name}"]
        if value is True
        else [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
        for name, value in values.items()
        if value is not None and value is not False
    ]


def torchrun(cluster: Cluster) -> list[Line]:
    first = ["torchrun", "--nproc-per-node", str(cluster.devices_on_a_node)]
    if cluster.nodes == 1:
        return [[*first, "--standalone"]]
    nodes = ["--nnodes", str(cluster.nodes)]
    return [
        [*first, *nodes],
        ["--node-rank", NODE_RANK],
        ["--master-addr", MASTER_ADDR],
        ["--master-port", MASTER_PORT],
    ]


def as_json(document: Mapping[str, object]) -> str:
    return json.dumps(document, indent=2) + "\n"


def steps_of(problem: Problem) -> int | None:
    return (
        -(-int(problem.job.tokens) // problem.job.tokens_per_step) if problem.job.tokens else None
    )


def batches(problem: Problem) -> str:
    job = problem.job
    if job.lengths is None:
        return f"sequences of {job.seq_len} tokens"
    return (
        f"sequences packed into rows of {job.seq_len} tokens"
        if job.packing
        else "sequences padded to the longest"
    )


def launch_script(launch: Launch, title: str) -> str:
    takes_script = any(SCRIPT in line for line in launch.command)
    lines = [
        "#!/usr/bin/env bash",
        f"# {title}",
        f"# Run it on every node, such as: {LAUNCH} {launch.example}",
        "set -euo pipefail",
        'here=$(CDPATH= cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)',
        *["script=${1:?name your training script first}", "shift"] * takes_script,
        *(_export_line(name, value) for name, value in launch.environment.items()),
        *['export PYTHONPATH="$here${PYTHONPATH:+:$PYTHONPATH}"'] * launch.is_imported,
        "",
        "exec "
        + " \\\n  ".join([*(" ".join(map(_quoted, line)) for line in launch.command), '"$@"']),
    ]
    return "\n".join(lines) + "\n"


def _export_line(name: str, value: str) -> str:
    line = f"export {name}={_quoted(value)}"
    if name != ALLOCATOR_VARIABLE:
        return line
    # As in a trial, the user's own allocator settings win.
    own_settings = "".join(f"${{{variable}:-}}" for variable in ALLOCATOR_VARIABLES)
    return f'[ -n "{own_settings}" ] || {line}'


def slurm_script(problem: Problem, folder: Path) -> str:
    cluster = problem.cluster
    devices = "cpus-per-task" if cluster.platform == "cpu" else "gpus-per-node"
    lines = [
        "#!/usr/bin/env bash",
        f"#SBATCH --job-name={slug(problem.model.name)}",
        f"#SBATCH --nodes={cluster.nodes}",
        "#SBATCH --ntasks-per-node=1",
        f"#SBATCH --{devices}={cluster.devices_on_a_node}",
        *["#SBATCH --exclusive", "#SBATCH --mem=0"] * (cluster.platform != "cpu"),
        f"# It takes the arguments of {LAUNCH}. Give sbatch your account, partition and time.",
        "set -euo pipefail",
        "",
        "# Slurm runs a copy of this file. Set EXPORT_DIR if the folder has moved.",
        f"written_to={shlex.quote(str(folder.absolute()))}",
        'MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)',
        "export MASTER_ADDR",
        "unset NODE_RANK  # each task takes its own from Slurm",
        'exec srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_ON_NODE" \\',
        f'  bash "${{EXPORT_DIR:-$written_to}}/{LAUNCH}" "$@"',
    ]
    return "\n".join(lines) + "\n"


def slug(name: str) -> str:
    """Safe in a comment and in a directive, where quotes do not help."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip(".-")[:64] or "model"


def _quoted(word: str) -> str:
    return word if isinstance(word, Shell) else shlex.quote(word)
