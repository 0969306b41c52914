"""Decide how many copies of the user's command can run side by side, each on its own devices."""

from typing import NamedTuple

from autotune.inputs.commands.launchers import VISIBLE_GPUS_VARIABLES, can_change_port
from autotune.inputs.commands.words import command_of
from autotune.inputs.machine import host
from autotune.schema.request import Request

GivenGpus = tuple[str | None, ...]
"""The values of the variables that named the GPUs, as the first run was started."""


class Sharing(NamedTuple):
    """This is how the devices are shared out among trials."""

    copies: int
    devices: int
    """The devices that one copy needs."""
    obstacle: str = ""
    """Why there is only one copy, though there may be devices for more."""


def copies_side_by_side(request: Request, given_gpus: GivenGpus | None, most: int) -> Sharing:
    """Return up to `most` copies. A Ray cluster's own size limits them only once it is joined."""
    cluster, setup = request.problem.cluster, request.setup
    devices = max(cluster.devices, (setup.ranks or 1) * setup.gpus_per_rank if setup else 1)
    if request.ray.address is None:
        most = min(most, _copies_here(request, devices))
    if obstacle := _obstacle(request, given_gpus):
        may_be_idle = most > 1 or request.ray.address is not None
        return Sharing(1, devices, obstacle if may_be_idle else "")
    return Sharing(max(1, most), devices)


def _copies_here(request: Request, devices: int) -> int:
    cluster = request.problem.cluster
    if cluster.platform == "cpu":
        return request.search.concurrency or 1  # Each copy would use all the cores.
    return (len(request.setup.gpus) if request.setup else host.gpus_of_kind(cluster)) // devices


def _obstacle(request: Request, given_gpus: GivenGpus | None) -> str:
    cluster, setup = request.problem.cluster, request.setup
    command = command_of(request.trainer)
    if cluster.nodes > 1:
        return "the command spans several nodes"
    picks_gpus = not command.environment.keys().isdisjoint(VISIBLE_GPUS_VARIABLES)
    if setup and cluster.platform != "cpu":
        picks_gpus |= setup.visible_gpus != given_gpus
    if picks_gpus:
        return "the command picks its own GPUs"
    ranks = (setup.ranks if setup else None) or cluster.devices
    if ranks > 1 and not can_change_port(command):
        return "its launcher's port cannot be changed"
    return ""
