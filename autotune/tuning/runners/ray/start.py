"""The way into this package. Importing it does not import Ray, which must first find its environment set."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.schema.cluster import Cluster
from autotune.schema.environment import EXPANDABLE_IN, tuning_variables
from autotune.schema.request import Request
from autotune.tuning.runners.interrupts import ends_in_time, remembering_interrupts
from autotune.tuning.runners.ray.connection import connected, prepare_environment

if TYPE_CHECKING:
    from autotune.tuning.runners.ray.pool import Pool


@contextmanager
def joined(request: Request) -> Iterator[list[int]]:
    """Join the request's Ray cluster. Yields each node's devices."""
    cluster = request.problem.cluster
    prepare_environment(request.ray.address, cluster.platform)
    from autotune.tuning.runners.ray.pool import usable_devices

    with connected(request.ray, cluster, 1):
        yield usable_devices(cluster)


@contextmanager
def warm_pool(
    request: Request,
    worker_groups: int,
    of: Cluster | None = None,
    note: Callable[[str], None] | None = None,
    sweep: Path | None = None,
) -> Iterator["Pool"]:
    """A pool of at least one gang and at most so many, ready to train. `of` is a gang's devices, if not the job's."""
    cluster = of or request.problem.cluster
    prepare_environment(request.ray.address, cluster.platform)
    from autotune.tuning.runners.ray.pool import Pool
    from autotune.tuning.runners.ray.rank import RankEnvironment

    # A worker on another node has that node's environment, and not the one that the user set for this sweep.
    environment = RankEnvironment(
        variables=tuning_variables(os.environ),
        expandable_segments=request.problem.framework.name in EXPANDABLE_IN,
    )
    with connected(request.ray, cluster, worker_groups) as ours:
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
            if (
                not ours
            ):  # our own instance takes its actors with it, and may be too far gone to answer
                ends_in_time(pool.close)
