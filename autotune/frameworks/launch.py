"""A launch is what an export returns. Its scripts quote everything that the user named."""

import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from textwrap import indent

from autotune.frameworks.nodes import NodeGroup
from autotune.schema.cluster import Cluster
from autotune.schema.environment import ALLOCATOR_VARIABLE, ALLOCATOR_VARIABLES
from autotune.schema.job import Job
from autotune.schema.problem import Problem

LAUNCH, SLURM = "launch.sh", "slurm.sbatch"
DEFAULT_PORT = 29500
LIBRARY_VARIABLE = "SCRIPT_USES"
"""It names the library that the script uses, in place of a look at its source."""
FIRST_NODE_VARIABLE = "FIRST_NODE_RANK"
"""On a mixed cluster, Slurm numbers each group's nodes from 0. This is the rank of that node."""


class Shell(str):
    """This word is left unquoted, so that the shell expands it."""


CommandLine = Sequence[str]
"""The words of one line of a command."""

SCRIPT = Shell('"$script"')
NODE_RANK = Shell('"${NODE_RANK:-${SLURM_NODEID:?set NODE_RANK to the number of this node}}"')
MIXED_NODE_RANK, MIXED_DEVICES = Shell('"$node_rank"'), Shell('"$devices"')
MASTER_ADDR = Shell('"${MASTER_ADDR:?set MASTER_ADDR to the address of node 0}"')
MASTER_PORT = Shell(f'"${{MASTER_PORT:-{DEFAULT_PORT}}}"')


@dataclass(frozen=True, kw_only=True)
class Variant:
    """This command takes the default's place for a script that uses a certain library."""

    library: str
    source_pattern: str
    """It is found in the source of such a script, by Python and by `grep -E` alike."""
    command: list[CommandLine]
    config: str | None
    refusal: str | None = None
    """Why such a script cannot run the recipe, if it cannot."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """This is the command that starts a run in some framework, with the files that it reads."""

    command: list[CommandLine]
    example: str
    """An example of the arguments that the user adds."""
    example_variables: str = ""
    """An example of the variables that the user sets, as they stand before a command."""
    files: dict[str, str] = field(default_factory=dict)
    """The text of each file, by its name."""
    environment: dict[str, str] = field(default_factory=dict)
    config: str | None = None
    """The name of the file that the framework is pointed at."""
    is_imported: bool = False
    """The files are Python modules, so their folder must be on Python's path."""
    default_script: str | None = None
    """The file that is run unless the first argument names a Python script."""
    release: str | None = None
    """The one of the target's releases that runs it, if the others do not."""
    node_groups: tuple[NodeGroup, ...] = ()
    """The nodes of a mixed cluster, in the order of their ranks."""
    variant: Variant | None = None
    preparation: str = ""
    """Shell code that may change the user's arguments before the command gets them."""
    changes: list[str] = field(default_factory=list)
    """What the user must change in their own script."""
    warnings: list[str] = field(default_factory=list)

    def arguments(self, folder: Path) -> list[str]:
        """Return what the script or the module is given, if the files are in that folder."""
        words = [word for line in self.command for word in line]
        start = words.index(SCRIPT) + 1 if SCRIPT in words else words.index("-m") + 2
        paths = {beside_the_script(name): str(folder / name) for name in self.files}
        return [paths[word] if isinstance(word, Shell) else word for word in words[start:]]

    def example_command(self, start: str) -> str:
        """Return an example of a command that starts with these words."""
        return " ".join(filter(None, (self.example_variables, start, self.example)))

    def with_flags(self, values: Mapping[str, object]) -> "Launch":
        """Return the launch with more flags."""
        return self.with_lines(flags(values))

    def with_lines(self, lines: Sequence[CommandLine]) -> "Launch":
        """Return the launch with more arguments."""
        return replace(self, command=[*self.command, *lines])


def beside_the_script(name: str) -> Shell:
    """Return the path of a file in the launch script's own folder."""
    return Shell(f'"$here/{name}"')


def flags(values: Mapping[str, object]) -> list[CommandLine]:
    """Return a line for each flag. True gives a bare switch, and None and False are left out."""
    lines: list[CommandLine] = []
    for name, value in values.items():
        if value is True:
            lines.append([f"--{name}"])
        elif isinstance(value, list):
            lines.append([f"--{name}", *map(str, value)])
        elif value is not None and value is not False:
            lines.append([f"--{name}", str(value)])
    return lines


def torchrun(cluster: Cluster) -> list[CommandLine]:
    """Return the lines that start one rank for each device of a node."""
    devices = MIXED_DEVICES if cluster.pools else str(cluster.devices_on_a_node)
    first = ["torchrun", "--nproc-per-node", devices]
    if cluster.nodes == 1:
        return [[*first, "--standalone"]]
    nodes = ["--nnodes", str(cluster.nodes)]
    return [
        [*first, *nodes],
        ["--node-rank", MIXED_NODE_RANK if cluster.pools else NODE_RANK],
        ["--master-addr", MASTER_ADDR],
        ["--master-port", MASTER_PORT],
    ]


def as_json(document: Mapping[str, object]) -> str:
    """Return the text of a JSON file."""
    return json.dumps(document, indent=2) + "\n"


def steps_of(problem: Problem) -> int | None:
    """Return the steps that it takes to train on `job.tokens`, if that is set."""
    job = problem.job
    if not job.tokens:
        return None
    if job.padded:  # The tokens of a step are rounded, which would add a step to an exact epoch.
        sequences = max(1, round(job.tokens / job.padded.mean))
        return math.ceil(sequences / job.sequences_per_step)
    return math.ceil(int(job.tokens) / job.tokens_per_step)


def describe_batches(problem: Problem) -> str:
    """Return, in words, what the user's data loader must yield."""
    job = problem.job
    if job.lengths is None:
        return f"sequences of {job.seq_len} tokens"
    if job.packing:
        return f"sequences packed into rows of {job.seq_len} tokens"
    if job.group_by_length:
        return "sequences of like length, padded to the longest"
    return "sequences padded to the longest"


def tf32_environment(job: Job) -> dict[str, str]:
    """Return the variable that turns TF32 on or off in any script, if the job says which."""
    if job.tf32 is None:
        return {}
    return {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"} if job.tf32 else {"NVIDIA_TF32_OVERRIDE": "0"}


def launch_script(launch: Launch, title: str) -> str:
    """Return the text of launch.sh, which passes its own arguments on to the command."""
    lines = [
        "#!/usr/bin/env bash",
        f"# {title}",
        f"# Run it on every node, such as: {launch.example_command(LAUNCH)}",
        "set -euo pipefail",
        'here=$(CDPATH= cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)',
    ]
    if launch.default_script:
        lines.append(f"script={beside_the_script(launch.default_script)}")
        lines.append('case "${1:-}" in *=*) ;; *.py) script=$1; shift ;; esac')
    elif any(SCRIPT in line for line in launch.command):
        lines += ["script=${1:?name your training script first}", "shift"]
    lines += [_export_line(name, value) for name, value in launch.environment.items()]
    if launch.is_imported:
        lines.append('export PYTHONPATH="$here${PYTHONPATH:+:$PYTHONPATH}"')
    if launch.node_groups:
        lines += ["", *_node_group_lines(launch.node_groups)]
    if launch.preparation:
        lines += ["", launch.preparation]
    if launch.variant:
        lines += ["", *_variant_lines(launch.variant)]
    lines += ["", _exec_line(launch.command)]
    return "\n".join(lines) + "\n"


def describe_nodes(group: NodeGroup) -> str:
    """Return, in words, which node ranks a pool has."""
    ranks = f"{group.first_node}-{group.last_node}" if group.nodes > 1 else group.first_node
    return f"NODE_RANK {ranks} on {slug(str(group.pool.name))}"


def _node_group_lines(groups: tuple[NodeGroup, ...]) -> list[str]:
    in_slurm = f"${{{FIRST_NODE_VARIABLE}:-0}} + ${{SLURM_NODEID:?set NODE_RANK for this node}}"
    lines = [
        "# The order of the nodes puts each pipeline stage on its pool.",
        f"node_rank=${{NODE_RANK:-$(({in_slurm}))}}",
    ]
    for group in groups:
        devices = f"devices={group.pool.devices_on_a_node}"
        lines.append(
            f'[ "$node_rank" -lt {group.first_node} ] || {devices}  # {describe_nodes(group)}'
        )
    return lines


def _variant_lines(variant: Variant) -> list[str]:
    library = variant.library
    if variant.refusal:
        action = f"echo {shlex.quote(variant.refusal)} >&2\nexit 2"
    else:
        action = _exec_line(variant.command)
    return [
        f"# Set {LIBRARY_VARIABLE} to {library} or to other, if the script's source misleads.",
        f'uses=$(grep -Eqs {shlex.quote(variant.source_pattern)} -- "$script" '
        f"&& echo {library} || echo other)",
        f'if [ "${{{LIBRARY_VARIABLE}:-$uses}}" = {library} ]; then',
        indent(action, "  "),
        "fi",
    ]


def _exec_line(command: list[CommandLine]) -> str:
    lines = [" ".join(map(_quoted, line)) for line in command]
    return "exec " + " \\\n  ".join([*lines, '"$@"'])


def _export_line(name: str, value: str) -> str:
    line = f"export {name}={_quoted(value)}"
    if name != ALLOCATOR_VARIABLE:
        return line
    # As in a trial, the user's own allocator settings win.
    own_settings = "".join(f"${{{variable}:-}}" for variable in ALLOCATOR_VARIABLES)
    return f'[ -n "{own_settings}" ] || {line}'


def slug(name: str) -> str:
    """Return a form of the name that is safe in a comment or a directive, where quoting fails."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip(".-")[:64] or "model"


def _quoted(word: str) -> str:
    return word if isinstance(word, Shell) else shlex.quote(word)
