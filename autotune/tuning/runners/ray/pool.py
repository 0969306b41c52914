"""The pool holds worker groups on devices of their own, and each runs one trial at a time."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import ray

from autotune.schema.cluster import Cluster
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.outcome import Outcome
from autotune.schema.run import PruningPoint, Run, RunReport, Step
from autotune.schema.trainer import TrainerSettings
from autotune.schema.units import counted
from autotune.tuning.runners.interrupts import POLL_S, interruptible, raise_if_interrupted
from autotune.tuning.runners.ray import rank_logs
from autotune.tuning.runners.ray.pool_nodes import device_resource, find_pools, ranks_by_node
from autotune.tuning.runners.ray.rank import RankEnvironment
from autotune.tuning.runners.ray.running_trial import RunningTrial, SingleWorker
from autotune.tuning.runners.ray.worker_group import WorkerGroup, WorkerLost
from autotune.tuning.runners.trial_folders import new_folder

SPARE_GROUP_WAIT_S = 2
"""How long to wait for the devices of each worker group after the first."""
MAX_FAILURE_STREAK = 3
"""A worker group is given up after this many infrastructure failures in a row."""


class _QueuedTrial(NamedTuple):
    run: Run
    timeout_s: float
    pruning_point: PruningPoint | None


class Pool:
    """A pool runs trials on warm worker groups, and replaces or gives up those that fail.

    A trial on a whole group goes through `submit` and `updates`. Runs that need one device each,
    such as the quality gate's and the proxies, go through `side_by_side`.
    """

    def __init__(
        self,
        note: Callable[[str], None] | None = None,
        sweep: Path | None = None,
        hang_s: float = TrainerSettings.hang_s,
    ) -> None:
        """Make an empty pool. The ranks' logs are kept in the folder `sweep`, if there is one."""
        self._note = note
        self._sweep = sweep
        self._hang_s = hang_s
        self._idle: list[WorkerGroup] = []
        # These are by trial number. A queued trial waits for a healthy worker group.
        self._queue: dict[int, _QueuedTrial] = {}
        self._running: dict[int, RunningTrial] = {}
        # These count infrastructure failures alone.
        self._failed_trials: set[int] = set()
        self._failure_streaks: Counter[WorkerGroup] = Counter()

    @property
    def has_idle_workers(self) -> bool:
        """Return whether a worker group is free, beyond those that queued trials will take."""
        return len(self._idle) > len(self._queue)

    @property
    def busy(self) -> bool:
        """Return whether any trial is running or queued."""
        return bool(self._running or self._queue)

    @property
    def idle_devices(self) -> int:
        """Return the number of devices in all the idle worker groups."""
        return sum(group.size for group in self._idle)

    @property
    def _worker_groups(self) -> list[WorkerGroup]:
        return [*self._idle, *(trial.worker_group for trial in self._running.values())]

    def grow(
        self,
        cluster: Cluster,
        entry: str,
        worker_groups: int,
        start_timeout_s: float,
        environment: RankEnvironment,
    ) -> None:
        """Reserve and warm up one worker group, and up to `worker_groups` if devices are free."""
        for index in range(min(worker_groups, _max_worker_groups(cluster))):
            # It joins the pool before the wait, so that `close` releases it after an interrupt.
            self._idle.append(WorkerGroup(cluster, entry, start_timeout_s, environment))
            wait_s = start_timeout_s if index == 0 else SPARE_GROUP_WAIT_S
            if not self._idle[-1].is_placed(wait_s):
                self._idle.pop().release()
                break
        if not self._idle:
            raise AutotuneError(
                f"The Ray cluster did not have {counted(cluster.devices, 'device')} free within "
                f"ray.start_timeout_s={start_timeout_s:g}. Other jobs hold them."
            )
        try:
            # Each phase begins on all the groups before the next, so that they start up together.
            for phase in (WorkerGroup.spawn, WorkerGroup.load, WorkerGroup.wait_until_warm):
                for group in self._idle:
                    phase(group)
        except WorkerLost:
            # Each group will get new actors for its first run.
            for group in self._idle:
                group.kill()

    def close(self) -> None:
        """Stop all workers, and give their devices back to the Ray cluster."""
        for group in self._worker_groups:
            group.release()

    # Trials on a whole worker group

    def submit(
        self, number: int, run: Run, timeout_s: float, pruning_point: PruningPoint | None = None
    ) -> None:
        """Start a trial, or queue it until a suitable worker group is idle."""
        self._queue[number] = _QueuedTrial(run, timeout_s, pruning_point)
        self._start_queued()

    def updates(self) -> Iterator[tuple[int, Step | Outcome]]:
        """Yield each step and outcome with its trial's number, until some trial has ended."""
        self._start_queued()
        running_at_first = len(self._running)
        while self._running and len(self._running) == running_at_first:
            yield from self._poll()

    def report(self, run: Run, timeout_s: float) -> RunReport:
        """Run a trainer that reports no steps on a whole worker group, and return its events."""
        self._revive_idle()
        trial = RunningTrial(self._idle[-1], run, timeout_s, None, self._hang_s)
        _wait_until_over([trial])
        return trial.finish()

    def _start_queued(self) -> None:
        while assignment := self._next_assignment():
            number, group = assignment
            if not self._revive_or_give_up(group):
                continue
            run, timeout_s, pruning_point = self._queue[number]
            try:
                trial = RunningTrial(group, run, timeout_s, pruning_point, self._hang_s)
            except WorkerLost:  # It died just after it answered.
                continue
            self._running[number] = trial
            del self._queue[number]
            self._idle.remove(group)

    def _next_assignment(self) -> tuple[int, WorkerGroup] | None:
        """Return the number of a queued trial and an idle group for it, if there is such a pair.

        A bad device would fail a trial's second run too, so after an infrastructure failure a
        trial waits for one of the groups with the best record.
        """
        shortest_streak = min(self._failure_streaks[group] for group in self._worker_groups)
        for number in self._queue:
            for group in reversed(self._idle):
                has_best_record = self._failure_streaks[group] == shortest_streak
                if has_best_record or number not in self._failed_trials:
                    return number, group
        return None

    def _poll(self) -> Iterator[tuple[int, Step | Outcome]]:
        _wait_for_events(self._running.values())
        for number, trial in list(self._running.items()):
            for step in trial.receive():
                yield number, step
            trial.pass_pruning_point()
            if trial.is_over:
                yield number, self._collect(number)

    def _collect(self, number: int) -> Outcome:
        """Return the outcome of a trial that is over, and free its worker group."""
        trial = self._running[number]
        outcome = trial.collect()
        outcome = replace(outcome, rank_logs=self._save_logs(trial, number))
        del self._running[number]
        self._idle.append(trial.worker_group)
        if outcome.of_machine:
            self._count_infrastructure_failure(number, trial.worker_group)
        else:
            del self._failure_streaks[trial.worker_group]
        return outcome

    # Runs of one device each

    def side_by_side(self, runs: Sequence[Run], entry: str, timeout_s: float) -> list[Outcome]:
        """Run the trainer `entry` once for each run, on all idle devices, and return the outcomes.

        Each run takes one device, and `timeout_s` is for all of them together.
        """
        reports = self.reports_side_by_side(runs, entry, timeout_s)
        return [
            replace(Outcome.from_events(run, report.events), device_s=report.device_s)
            for run, report in zip(runs, reports, strict=True)
        ]

    def reports_side_by_side(
        self, runs: Sequence[Run], entry: str, timeout_s: float
    ) -> list[RunReport]:
        """Do as `side_by_side` does, but return the events, for a trainer that reports no steps.

        A run that meets an infrastructure failure runs once more, if there is time.
        """
        deadline_s = time.monotonic() + timeout_s
        reports = self._run_in_waves(runs, entry, deadline_s)
        failed_indices = [
            index
            for index, report in enumerate(reports)
            if report.failure.of_machine and time.monotonic() < deadline_s
        ]
        retries = self._run_in_waves([runs[index] for index in failed_indices], entry, deadline_s)
        for index, retry in zip(failed_indices, retries, strict=True):
            reports[index] = replace(retry, device_s=reports[index].device_s + retry.device_s)
        return reports

    def _run_in_waves(self, runs: Sequence[Run], entry: str, deadline_s: float) -> list[RunReport]:
        """Return the report of each run. A wave has as many runs as there are idle devices."""
        reports = []
        while runs:
            self._revive_idle()
            workers = [(group, index) for group in self._idle for index in range(group.size)]
            assert workers, "no worker group is idle"
            left_s = deadline_s - time.monotonic()
            wave = [
                RunningTrial(group, run, left_s, None, self._hang_s, SingleWorker(entry, index))
                for run, (group, index) in zip(runs, workers, strict=False)
            ]
            # Finishing a run that crashed kills its whole group, so all must be over first.
            _wait_until_over(wave)
            for trial in wave:
                reports.append(trial.finish())
                self._save_logs(trial, entry.rpartition(".")[2])
            runs = runs[len(wave) :]
        return reports

    # The health of worker groups, and their logs

    def _revive_idle(self) -> None:
        for group in list(self._idle):
            self._revive_or_give_up(group)

    def _revive_or_give_up(self, group: WorkerGroup) -> bool:
        """Return whether an idle group is ready to run. One that cannot be revived is given up.

        Raise `AutotuneError` if that group is the last.
        """
        is_last = len(self._worker_groups) == 1
        try:
            try:
                group.revive(wait_for_nodes=is_last)
            except WorkerLost:
                group.revive(wait_for_nodes=is_last)
        except AutotuneError as error:
            if is_last:
                raise AutotuneError(f"{error}\nRun the same command again to go on.") from error
            self._give_up(group, str(error))
            return False
        return True

    def _count_infrastructure_failure(self, number: int, group: WorkerGroup) -> None:
        self._failed_trials.add(number)
        self._failure_streaks[group] += 1
        if self._failure_streaks[group] >= MAX_FAILURE_STREAK and len(self._worker_groups) > 1:
            reason = f"One worker group had {MAX_FAILURE_STREAK} infrastructure failures in a row."
            self._give_up(group, reason)

    def _give_up(self, group: WorkerGroup, reason: str) -> None:
        self._idle.remove(group)
        group.release()
        if self._note:
            remaining = counted(len(self._worker_groups), "worker group")
            self._note(f"{reason} Going on with {remaining}.")

    def _save_logs(self, trial: RunningTrial, name: int | str) -> str | None:
        """Save what the ranks printed, and return the folder's path within the sweep's."""
        if self._sweep is None or not trial.printed:
            return None
        folder = new_folder(self._sweep, name)
        try:
            rank_logs.save(trial.printed, folder)
        except OSError as error:  # The trial's figures matter more than its log.
            if self._note:
                self._note(f"The ranks' logs cannot be kept in {folder}: {error.strerror}.")
            return None
        return str(folder.relative_to(self._sweep))


def _wait_until_over(trials: Sequence[RunningTrial]) -> None:
    while running := [trial for trial in trials if not trial.is_over]:
        _wait_for_events(running)
        for trial in running:
            trial.receive()


def _wait_for_events(trials: Iterable[RunningTrial]) -> None:
    ray.wait([stream for trial in trials for stream in trial.streams], timeout=POLL_S)
    raise_if_interrupted()


@interruptible
def usable_devices(cluster: Cluster) -> list[int]:
    """Return how many ranks each live node of the Ray cluster could hold, if nothing else ran."""
    return ranks_by_node(cluster, ray.nodes())


@interruptible
def _max_worker_groups(cluster: Cluster) -> int:
    """Return how many worker groups the Ray cluster could hold.

    Raise `BadInput` if it could hold none, since Ray would wait for that one for ever.
    """
    if cluster.pools:
        return min(
            cluster.pool(name).copies_in(ranks_by_node(cluster, own.nodes))
            for name, own in find_pools(cluster, ray.nodes()).items()
        )
    devices_by_node = ranks_by_node(cluster, ray.nodes())
    worker_groups = cluster.copies_in(devices_by_node)
    if not worker_groups:
        raise BadInput(
            f"cluster.devices={cluster.devices} needs {counted(cluster.nodes, 'node')} with "
            f"{counted(cluster.devices_on_a_node, device_resource(cluster))} each, "
            f"but the Ray cluster's nodes have {devices_by_node}. "
            "Lower cluster.devices or cluster.devices_per_node, or add nodes."
        )
    return worker_groups
