"""Read how many ranks a launcher starts, and keep trials that run side by side off one port."""

import os
from typing import NamedTuple

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.words import TOOLS, UserCommand, flag_values
from autotune.inputs.shell.unresolved import is_unresolved

# The launcher's flags for the ranks on a node and for the number of nodes.
SIZE_FLAGS = {
    "torchrun": ("nproc_per_node", "nnodes"),
    "deepspeed": ("num_gpus", "num_nodes"),
}
PORT_FLAGS = {
    "torchrun": "--master_port",
    "accelerate": "--main_process_port",
    "deepspeed": "--master_port",
}
VISIBLE_GPUS_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class Ranks(NamedTuple):
    """These are the ranks that a command starts. None means that it does not say."""

    total: int | None = None
    per_node: int | None = None


def launched_ranks(command: UserCommand) -> Ranks:
    """Return the ranks that torchrun's or DeepSpeed's options, or a tool's variables, ask for."""
    per_node, nodes = _sizes(command)
    return _on_each_node(int(per_node), nodes) if per_node.isdecimal() else Ranks()


def picked_gpus(command: UserCommand) -> int | None:
    """Return how many GPUs the command's own variables leave visible on all nodes, if they say."""
    for name in VISIBLE_GPUS_VARIABLES:
        listed = command.environment.get(name, "")
        if listed and not is_unresolved(listed):
            _, nodes = _sizes(command)
            return _on_each_node(len(listed.strip(",").split(",")), nodes).total
    return None


def _sizes(command: UserCommand) -> tuple[str, str]:
    """Return the ranks on a node and the nodes, as they are written. Either may be empty."""
    if command.launcher in SIZE_FLAGS:
        options = flag_values(command.launcher_options)
        per_node, nodes = ("".join(options.get(name, [])) for name in SIZE_FLAGS[command.launcher])
        return per_node or ("1" if command.launcher == "torchrun" else ""), nodes
    # LLaMA-Factory and ms-swift start torchrun themselves, and ms-swift starts one rank by default.
    variables = {**(os.environ if command.name in TOOLS else {}), **command.environment}
    default = "1" if command.name == "swift" and command.launcher is None else ""
    return variables.get("NPROC_PER_NODE", default), variables.get("NNODES", "")


def _on_each_node(per_node: int, nodes: str) -> Ranks:
    most_nodes = nodes.rpartition(":")[2] or "1"  # an elastic job has MIN:MAX
    return Ranks(per_node * int(most_nodes) if most_nodes.isdecimal() else None, per_node)


def can_change_port(command: UserCommand) -> bool:
    """Return whether `use_port` knows the command's launcher."""
    return command.launcher is not None or command.name in TOOLS


def use_port(draft: Draft, port: int) -> None:
    """Have the draft's launcher hold its rendezvous at this port."""
    command = draft.command
    # LLaMA-Factory and ms-swift read the first, and torchrun the second.
    for name in ("MASTER_PORT", "PET_MASTER_PORT"):
        draft.set_variable(name, str(port))
    options = flag_values(command.launcher_options)
    arguments = flag_values(command.arguments)
    if command.launcher and "standalone" not in options:  # or torchrun finds a free port itself
        draft.set_launcher_flag(PORT_FLAGS[command.launcher], port)
        for endpoint in options.get("rdzv_endpoint", []):
            draft.set_launcher_flag("--rdzv_endpoint", f"{endpoint.partition(':')[0]}:{port}")
    elif command.name == "axolotl" and arguments.get("launcher", ["accelerate"]) == ["accelerate"]:
        draft.set_flag("--main_process_port" if "" in arguments else "--main-process-port", port)
    elif command.name == "trl" and arguments.keys() & {"num_processes", "accelerate_config"}:
        draft.set_flag("--main_process_port", port)


def show_every_rank(draft: Draft) -> None:
    """Have torchrun print the output of all its ranks, and keep no log folder of the user's."""
    if draft.command.launcher == "torchrun":
        for flag in ("--local-ranks-filter", "--redirects", "-r", "--log-dir"):
            draft.set_launcher_flag(flag, None)
