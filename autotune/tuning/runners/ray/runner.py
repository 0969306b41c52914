"""This module has the runner of full trials on Ray, and the base that the proxies share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from autotune.schema.cluster import Cluster
from autotune.schema.outcome import Fidelity, Outcome
from autotune.schema.request import Request
from autotune.schema.run import Run
from autotune.search.candidates import Candidates
from autotune.tuning.runners.devices import worker_group_limit
from autotune.tuning.runners.protocol import (
    Runner,
    RunnerContext,
    StartupTimes,
    Submission,
    Updates,
)
from autotune.tuning.runners.proxies.pool import ProxyPool
from autotune.tuning.runners.ray.start import warm_pool
from autotune.tuning.runners.stand_in import StandIn

if TYPE_CHECKING:
    from autotune.tuning.runners.ray.pool import Pool


@dataclass(kw_only=True)
class LazyPool:
    """A lazy pool starts its workers when the first of the runners that share it starts."""

    group_cluster: Cluster
    """The devices of one worker group."""
    max_groups: int
    _pool: "Pool | None" = field(default=None, init=False)

    def start(self, request: Request, context: RunnerContext) -> "Pool":
        """Return the pool, after starting it if no runner has yet."""
        if self._pool is None:
            context.observer.status("Starting the workers.")
            starting = warm_pool(
                request,
                worker_groups=max(1, min(self.max_groups, context.max_concurrency)),
                group_cluster=self.group_cluster,
                note=context.observer.note,
                sweep=context.folder,
            )
            self._pool = context.exit_stack.enter_context(starting)
        return self._pool


class RayRunner(StandIn, Runner):
    """This is the base of the runners whose trials run in Ray's warm workers."""

    # The workers stay warm, so a run only builds its model and its process groups.
    startup = StartupTimes(expected_s=20, expected_on_a_cpu_s=2, allowed_s=300)
    _pool: "Pool"

    def __init__(self, request: Request, workers: LazyPool) -> None:
        self._request = request
        self.workers = workers

    def start(self, context: RunnerContext) -> None:
        self._pool = self.workers.start(self._request, context)

    def side_by_side(self, runs: Sequence[Run], entry: str, timeout_s: float) -> list[Outcome]:
        return self._pool.side_by_side(runs, entry, timeout_s)


class FullRunner(RayRunner):
    """This runner trains the whole job for a few steps, with one worker group for each trial."""

    fidelity = "full"
    can_calibrate = True
    _traces: ProxyPool

    @classmethod
    def for_sweep(cls, request: Request, candidates: Candidates) -> Self:
        max_groups = worker_group_limit(request)
        if candidates.offload and not request.search.concurrency:
            max_groups = 1  # each trial is promised the whole host
        return cls(request, LazyPool(group_cluster=request.problem.cluster, max_groups=max_groups))

    def start(self, context: RunnerContext) -> None:
        super().start(context)
        self._traces = ProxyPool(
            self._request,
            self._pool,
            fidelity="trace",
            max_trials=1,
            checks_device=False,
            note=context.observer.note,
            limit_timeout=context.limit_timeout,
        )

    @property
    def has_idle_workers(self) -> bool:
        # A trace that is waiting needs the idle workers.
        return self._pool.has_idle_workers and self._traces.has_idle_workers

    @property
    def can_prune(self) -> bool:
        # A stand-in's steps do not compare with the best trial's, which have been carried over.
        return self._request.stand_in is None

    @property
    def probe_fidelities(self) -> tuple[Fidelity, ...]:
        # Another trainer has no trace, and its peak may depend on the global batch.
        return ("trace", "full") if self._request.trainer.has_built_in_entry else ()

    def submit(self, submission: Submission) -> None:
        if submission.probe == "trace":
            self._traces.submit(submission)
        else:
            self._pool.submit(
                submission.number, submission.run, submission.timeout_s, submission.pruning_point
            )

    def updates(self) -> Updates:
        traced = list(self._traces.updates())
        return iter(traced) if traced else self._pool.updates()
