"""A job in a queue has the nodes and the GPUs that its command and its cluster give together."""

from pathlib import Path

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.launchers import launched_ranks
from autotune.inputs.commands.words import UserCommand, flag_values
from autotune.schema.cluster import Cluster


def sized_for(command: UserCommand, cluster: Cluster, *, has_devices: bool) -> UserCommand:
    """Return the command with the sizes that its torchrun leaves out taken from the cluster.

    `has_devices` says that the user gave `cluster.devices`, which is otherwise only a default.
    """
    if command.launcher != "torchrun":
        return command
    options = flag_values(command.launcher_options)
    draft = Draft(command, Path())
    if "nproc_per_node" not in options:
        nodes = launched_ranks(command).total  # as torchrun would start one rank on each
        per_node = cluster.devices_on_a_node
        if has_devices and nodes and "nnodes" in options:
            per_node = max(1, cluster.devices // nodes)
        draft.set_launcher_flag("--nproc-per-node", per_node)
    elif not has_devices:
        return command
    if "nnodes" not in options:
        per_node = launched_ranks(draft.command).per_node or cluster.devices_on_a_node
        if cluster.devices > per_node:
            draft.set_launcher_flag("--nnodes", cluster.devices // per_node)
    return draft.command
