"""These runners give a recipe a trace, or a trace and then a slice, in place of a full trial."""

from typing import Self

from autotune.schema.cluster import Cluster
from autotune.schema.request import Request
from autotune.schema.units import GIB
from autotune.search.candidates import Candidates
from autotune.tuning.runners.devices import (
    check_disk,
    devices_for_slices,
    proxy_limit,
    worker_group_limit,
)
from autotune.tuning.runners.protocol import RunnerContext, Submission, Updates
from autotune.tuning.runners.proxies.pool import ProxyPool
from autotune.tuning.runners.ray.runner import LazyPool, RayRunner

TRACE_BYTES = GIB // 2  # that a worker needs beyond torch itself


class ProxyRunner(RayRunner):
    """This is the base of the runners that take one device for each trial."""

    retries_by_itself = True  # only the trace or the slice that failed runs again
    _proxies: ProxyPool

    def __init__(
        self, request: Request, workers: LazyPool, max_trials: int, *, checks_device: bool = True
    ) -> None:
        """`max_trials` and `checks_device` are as in `ProxyPool`."""
        super().__init__(request, workers)
        self._max_trials = max_trials
        self._checks_device = checks_device

    def start(self, context: RunnerContext) -> None:
        super().start(context)
        self._proxies = ProxyPool(
            self._request,
            self._pool,
            fidelity=self.fidelity,
            max_trials=self._max_trials,
            checks_device=self._checks_device,
            note=context.observer.note,
            limit_timeout=context.limit_timeout,
        )

    @property
    def has_idle_workers(self) -> bool:
        return self._proxies.has_idle_workers

    def submit(self, submission: Submission) -> None:
        self._proxies.submit(submission)

    def updates(self) -> Updates:
        return self._proxies.updates()


class TraceRunner(ProxyRunner):
    """This runner traces one rank's memory on fake tensors, on any CPU. Its times are predicted."""

    fidelity = "trace"

    @classmethod
    def for_sweep(cls, request: Request, candidates: Candidates) -> Self:
        cpu = Cluster(
            device="cpu", platform="cpu", devices=1, devices_per_node=1, memory_bytes=TRACE_BYTES
        )
        max_trials = proxy_limit(request, cpu)
        return cls(request, LazyPool(group_cluster=cpu, max_groups=max_trials), max_trials)


class SliceRunner(ProxyRunner):
    """This runner traces the memory, times a few layers, and projects them onto the cluster."""

    fidelity = "slice"

    @classmethod
    def for_sweep(cls, request: Request, candidates: Candidates) -> Self:
        return cls.on_devices(request, devices_for_slices(request))

    @classmethod
    def on_devices(cls, request: Request, devices: int) -> Self:
        """Return a runner with up to so many workers, each a worker group of its own."""
        check_disk(request)
        device = request.problem.cluster.one_device
        max_trials = min(devices, proxy_limit(request, device))
        return cls(request, LazyPool(group_cluster=device, max_groups=max_trials), max_trials)

    @classmethod
    def on_the_whole_cluster(cls, request: Request) -> Self:
        """Return a runner whose worker groups are large enough to run full trials too."""
        cluster = request.problem.cluster
        workers = LazyPool(group_cluster=cluster, max_groups=worker_group_limit(request))
        # Where the whole job runs too, its devices are the cluster's by any name.
        return cls(request, workers, proxy_limit(request, cluster), checks_device=False)
