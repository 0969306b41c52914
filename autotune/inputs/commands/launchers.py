"""Read how many ranks a launcher starts, and keep trials that run side by side off one port."""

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
    if command.launcher in SIZE_FLAGS:
        options = flag_values(command.launcher_options)
        per_node, nodes = ("".join(options.get(name, [])) for name in SIZE_FLAGS[command.launcher])
        if command.launcher == "torchrun":
            per_node = per_node or "1"
    else:  # LLaMA-Factory and ms-swift start torchrun themselves.
        per_node = command.environment.get("NPROC_PER_NODE", "")
        nodes = command.environment.get("NNODES", "")
    if not per_node.isdecimal():
        return Ranks()
    most_nodes = nodes.rpartition(":")[2] or "1"  # an elastic job has MIN:MAX
    if not most_nodes.isdecimal():
        return Ranks(per_node=int(per_node))
    return Ranks(int(per_node) * int(most_nodes), int(per_node))


def picked_gpus(command: UserCommand) -> int | None:
    """Return how many GPUs the command's own variables leave visible, if they say."""
    for name in VISIBLE_GPUS_VARIABLES:
        listed = command.environment.get(name, "")
        if listed and not is_unresolved(listed):
            return len(listed.strip(",").split(","))
    return None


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
