"""These checks say how many trials the devices at hand can run, before Ray is started."""

import math
import os
from pathlib import Path

from autotune.inputs.machine import host
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.request import Request


def worker_group_limit(request: Request) -> int:
    """Return the most full trials that may run at once. Raise BadInput if not even one can."""
    wanted = request.search.concurrency or request.search.trials
    if request.ray.address is not None:
        return wanted  # the pool takes what that cluster has free
    cluster = request.problem.cluster
    check_disk(request)
    if cluster.platform == "cpu":
        max_processes = host.cpu_ranks_with_memory(0)
        if cluster.devices > max_processes:
            raise BadInput(
                f"cluster.devices={cluster.devices} needs a process for each, and this machine has "
                f"the memory for {max_processes}. Lower it, or use ray.address= for a Ray cluster."
            )
        # One worker group always runs, on shared cores if need be.
        return min(wanted, max(1, _cpu_ranks(cluster) // cluster.devices))
    gpus = host.gpus_of_kind(cluster)
    if gpus < cluster.devices:
        raise BadInput(
            f"This needs cluster.devices={cluster.devices} of cluster.device={cluster.device}, and "
            f"torch sees {host.gpus_in_words()} here. Use cluster=local for this machine, or "
            "ray.address= for a Ray cluster that has them. A sweep can do with fewer: "
            "trainer=slice needs one, and trainer=trace none."
        )
    return min(wanted, gpus // cluster.devices)


def proxy_limit(request: Request, cluster: Cluster) -> int:
    """Return the most traces or slices to run at once, each on one of that cluster's devices."""
    # Half of the trials at most, so that the others are chosen by what those have shown.
    wanted = request.search.concurrency or math.ceil(request.search.trials / 2)
    if request.ray.address is None and cluster.platform == "cpu":
        return max(1, min(wanted, _cpu_ranks(cluster)))
    return wanted


def devices_for_slices(request: Request) -> int:
    """Return how many devices slices can use. Raise BadInput if there is none of the right kind."""
    cluster = request.problem.cluster
    if request.ray.address is not None or cluster.platform == "cpu":
        return proxy_limit(request, cluster)  # the pool takes what a Ray cluster has free
    gpus = host.gpus_of_kind(cluster)
    if not gpus:
        raise wrong_device_error(cluster, f"torch sees {host.gpus_in_words()} here")
    return gpus


def check_disk(request: Request) -> None:
    """Raise BadInput if trials on this machine could not offload to `cluster.disk_path`."""
    folder = request.problem.cluster.disk_path
    if not folder or request.ray.address is not None:
        return
    if not (Path(folder).is_dir() and os.access(folder, os.W_OK)):
        raise BadInput(
            f"cluster.disk_path={folder} is not a folder that can be written. "
            "Name one, or leave it out."
        )


def wrong_device_error(cluster: Cluster, found: str) -> BadInput:
    """Return the error for a lack of the cluster's device. `found` says what there is instead."""
    return BadInput(
        f"Trials need at least one cluster.device={cluster.device}, and {found}. "
        "One kind of device says nothing of another's speed. What can be done here:\n"
        "  trainer=trace   ranks recipes by their predicted time, and traces their memory, "
        "on any CPU\n"
        "  autotune plan   ranks them by the prior alone, in about a second\n"
        "  ray.address=    runs the trials on a Ray cluster that has such a device\n"
        "  cluster=local   tunes for this machine"
    )


def _cpu_ranks(cluster: Cluster) -> int:
    """Return how many ranks this machine has both a core and `cluster.memory` for."""
    return min(host.cpu_cores(), host.cpu_ranks_with_memory(cluster.memory_bytes))
