"""These functions start or join Ray.

Importing this module does not import Ray, whose environment variables must be set first.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.schema.cluster import Cluster
from autotune.schema.environment import tuning_variables
from autotune.schema.request import Request
from autotune.tuning.runners.interrupts import ends_in_time, remembering_interrupts
from autotune.tuning.runners.ray.connection import connected, prepare_environment

if TYPE_CHECKING:
    from autotune.tuning.runners.ray.pool import Pool


@contextmanager
def joined(request: Request) -> Iterator[list[int]]:
    """Join the request's Ray cluster, and yield the number of usable devices on each node."""
    cluster = request.problem.cluster
    prepare_environment(request.ray.address, cluster.platform)
    from autotune.tuning.runners.ray.pool import usable_devices

    with connected(request.ray, cluster, 1):
        yield usable_devices(cluster)


@contextmanager
def warm_pool(
    request: Request,
    worker_groups: int,
    *,
    group_cluster: Cluster | None = None,
    note: Callable[[str], None] | None = None,
    sweep: Path | None = None,
) -> Iterator["Pool"]:
    """Yield a pool that is ready to train, with one worker group or up to `worker_groups`.

    `group_cluster` is the devices of one group, if they are not the whole job's. The ranks' logs
    are kept in the folder `sweep`, if one is given.
    """
    cluster = group_cluster or request.problem.cluster
    prepare_environment(request.ray.address, cluster.platform)
    from autotune.tuning.runners.ray.pool import Pool
    from autotune.tuning.runners.ray.rank import RankEnvironment

    # A worker on another node has that node's environment, not the one that the user set here.
    environment = RankEnvironment(
        variables=tuning_variables(os.environ),
        expandable_segments=request.problem.framework.expandable_segments,
    )
    with connected(request.ray, cluster, worker_groups) as is_our_instance:
        pool = Pool(note, sweep, request.trainer.hang_s)
        try:
            with remembering_interrupts():
                pool.grow(
                    cluster,
                    request.trainer.entry,
                    worker_groups,
                    request.ray.start_timeout_s,
                    environment,
                )
                yield pool
        finally:
            # Our own instance takes its actors with it, and may be too far gone to answer.
            if not is_our_instance:
                ends_in_time(pool.close)
