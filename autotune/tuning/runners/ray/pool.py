"""Gangs on devices of their own, each running one trial at a time."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import ray

from autotune.schema.cluster import Cluster
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.outcome import Outcome
from autotune.schema.run import PruningPoint, Report, Run, Step
from autotune.schema.trainer import TrainerSettings
from autotune.schema.units import counted
from autotune.tuning.runners.interrupts import POLL_S, interruptible, raise_if_interrupted
from autotune.tuning.runners.ray import rank_logs
from autotune.tuning.runners.ray.rank import RankEnvironment
from autotune.tuning.runners.ray.running_trial import Alone, RunningTrial
from autotune.tuning.runners.ray.worker_group import WorkerGroup, WorkerLost, device_resource
from autotune.tuning.runners.trial_folders import new_folder

SPARE_GANG_WAIT_S = 2
MOST_SPOILT_IN_A_ROW = 3


class Pool:
    def __init__(
        self,
        note: Callable[[str], None] | None = None,
        sweep: Path | None = None,
        hang_s: float = TrainerSettings.hang_s,
    ) -> None:
        """The ranks' logs are kept in the folder `sweep`, if there is one."""
        self._note, self._sweep, self._hang_s = note, sweep, hang_s
        self._idle: list[WorkerGroup] = []
        self._flights: dict[int, RunningTrial] = {}
        self._queue: dict[
            int, tuple[Run, float, PruningPoint | None]
        ] = {}  # trials that wait for a sound gang
        self._spoilt_trials: set[int] = set()
        self._spoilt_in_a_row: Counter[WorkerGroup] = Counter()

    @property
    def has_idle_workers(self) -> bool:
        return len(self._idle) > len(self._queue)

    @property
    def busy(self) -> bool:
        return bool(self._flights or self._queue)

    @property
    def idle_devices(self) -> int:
        return sum(worker_group.size for worker_group in self._idle)

    @property
    def _worker_groups(self) -> list[WorkerGroup]:
        return [*self._idle, *(flight.worker_group for flight in self._flights.values())]

    def grow(
        self,
        cluster: Cluster,
        entry: str,
        worker_groups: int,
        start_timeout_s: float,
        environment: RankEnvironment,
    ) -> None:
        """Reserve and warm up one gang, and up to so many where devices are free."""
        for index in range(min(worker_groups, _gangs_with_room(cluster))):
            self._idle.append(WorkerGroup(cluster, entry, start_timeout_s, environment))
            if not self._idle[-1].is_placed(SPARE_GANG_WAIT_S if index else start_timeout_s):
                self._idle.pop().release()
                break
        if not self._idle:
            raise AutotuneError(
                f"The Ray cluster did not have {counted(cluster.devices, 'device')} free within "
                f"ray.start_timeout_s={start_timeout_s:g}. Other jobs hold them."
            )
        try:
            for stage in (WorkerGroup.spawn, WorkerGroup.load, WorkerGroup.wait_until_warm):
                for worker_group in self._idle:
                    stage(worker_group)
        except WorkerLost:  # each gets new actors for its first run
            for worker_group in self._idle:
                worker_group.kill()

    def submit(
        self, number: int, run: Run, timeout_s: float, checkpoint: PruningPoint | None = None
    ) -> None:
        self._queue[number] = run, timeout_s, checkpoint
        self._start_queued()

    def updates(self) -> Iterator[tuple[int, Step | Outcome]]:
        """What happens to each trial, by its number, until one ends and its gang is free."""
        self._start_queued()
        in_flight = len(self._flights)
        while in_flight and len(self._flights) == in_flight:
            yield from self._poll()

    def side_by_side(self, runs: Sequence[Run], entry: str, timeout_s: float) -> list[Outcome]:
        """Runs of one device each, in another trainer, on all the idle devices. The time is for them all."""
        reports = zip(runs, self.reports_side_by_side(runs, entry, timeout_s), strict=True)
        return [
            replace(Outcome.from_events(run, each.events), device_s=each.device_s)
            for run, each in reports
        ]

    def reports_side_by_side(
        self, runs: Sequence[Run], entry: str, timeout_s: float
    ) -> list[Report]:
        """The same, for a trainer that reports no steps."""
        end_s = time.monotonic() + timeout_s
        reports = list(self._flown_alone(runs, entry, end_s))
        spoilt = [
            index
            for index, each in enumerate(reports)
            if each.failure.of_machine and time.monotonic() < end_s
        ]
        for index, again in zip(
            spoilt, self._flown_alone([runs[each] for each in spoilt], entry, end_s), strict=True
        ):
            reports[index] = replace(again, device_s=reports[index].device_s + again.device_s)
        return reports

    def report(self, run: Run, timeout_s: float) -> Report:
        """Of one such run on a whole gang."""
        self._revive_idle()
        _fly([flight := RunningTrial(self._idle[-1], run, timeout_s, None, self._hang_s)])
        return flight.report()

    def _start_queued(self) -> None:
        while seat := next(self._seats(), None):
            number, worker_group = seat
            if self._keeps(worker_group):
                try:
                    self._flights[number] = RunningTrial(
                        worker_group, *self._queue[number], self._hang_s
                    )
                except WorkerLost:  # in the moment since it answered
                    continue
                del self._queue[number]
                self._idle.remove(worker_group)

    def _seats(self) -> Iterator[tuple[int, WorkerGroup]]:
        """A bad device would spoil a trial's second run too, so that waits for a gang with the best record."""
        fewest = min(self._spoilt_in_a_row[worker_group] for worker_group in self._worker_groups)
        for number in self._queue:
            for worker_group in reversed(self._idle):
                if (
                    number not in self._spoilt_trials
                    or self._spoilt_in_a_row[worker_group] == fewest
                ):
                    yield number, worker_group

    def _revive_idle(self) -> None:
        for worker_group in list(self._idle):
            self._keeps(worker_group)

    def _keeps(self, worker_group: WorkerGroup) -> bool:
        """An idle gang that cannot be revived is given up, unless it is the last."""
        others = len(self._worker_groups) - 1
        try:
            try:
                worker_group.revive(patient=not others)
            except WorkerLost:
                worker_group.revive(patient=not others)
        except AutotuneError as error:
            if not others:
                raise AutotuneError(f"{error}\nRun the same command again to go on.") from error
            self._give_up(worker_group, str(error))
            return False
        return True

    def _give_up(self, worker_group: WorkerGroup, reason: str) -> None:
        self._idle.remove(worker_group)
        worker_group.release()
        if self._note:
            self._note(f"{reason} Going on with {counted(len(self._worker_groups), 'gang')}.")

    def _land(self, number: int) -> Outcome:
        outcome = self._flights[number].land()
        outcome = replace(outcome, rank_logs=self._keep_logs(self._flights[number], number))
        self._idle.append(worker_group := self._flights.pop(number).worker_group)
        if not outcome.of_machine:
            del self._spoilt_in_a_row[worker_group]
            return outcome
        self._spoilt_trials.add(number)
        self._spoilt_in_a_row[worker_group] += 1
        if (
            self._spoilt_in_a_row[worker_group] >= MOST_SPOILT_IN_A_ROW
            and len(self._worker_groups) > 1
        ):
            self._give_up(
                worker_group, f"One gang's devices spoilt {MOST_SPOILT_IN_A_ROW} trials in a row."
            )
        return outcome

    def _keep_logs(self, flight: RunningTrial, name: int | str) -> str | None:
        """Save what the ranks printed, and return the folder's path within the sweep's."""
        if self._sweep is None or not flight.printed:
            return None
        folder = new_folder(self._sweep, name)
        try:
            rank_logs.save(flight.printed, folder)
        except OSError as error:  # the trial's figures matter more than its log
            if self._note:
                self._note(f"The ranks' logs cannot be kept in {folder}: {error.strerror}.")
            return None
        return str(folder.relative_to(self._sweep))

    def _flown_alone(self, runs: Sequence[Run], entry: str, end_s: float) -> Iterator[Report]:
        while runs:
            self._revive_idle()
            wave = list(
                zip(
                    runs,
                    (worker_group for worker_group in self._idle for _ in range(worker_group.size)),
                    strict=False,
                )
            )
            assert wave, "no gang is idle"
            flights, left_s = [], end_s - time.monotonic()
            for worker_group in self._idle:
                its = [run for run, seat in wave if seat is worker_group]
                for worker, run in enumerate(its):
                    flights.append(
                        RunningTrial(
                            worker_group, run, left_s, None, self._hang_s, Alone(entry, worker)
                        )
                    )
            _fly(
                flights
            )  # one that crashed would take its gang down as it lands, so all land together
            for flight in flights:
                report = flight.report()
                self._keep_logs(flight, entry.rpartition(".")[2])
                yield report
            runs = runs[len(wave) :]

    def _poll(self) -> Iterator[tuple[int, Step | Outcome]]:
        _wait_for_events(self._flights.values())
        for number, flight in list(self._flights.items()):
            yield from ((number, step) for step in flight.receive_all())
            flight.pass_checkpoint()
            if flight.is_over:
                yield number, self._land(number)

    def close(self) -> None:
        for worker_group in self._worker_groups:
            worker_group.release()


def _fly(flights: Sequence[RunningTrial]) -> None:
    while flying := [flight for flight in flights if not flight.is_over]:
        _wait_for_events(flying)
        for flight in flying:
            flight.receive_all()


def _wait_for_events(flights: Iterable[RunningTrial]) -> None:
    ray.wait([stream for flight in flights for stream in flight.streams], timeout=POLL_S)
    raise_if_interrupted()


@interruptible
def usable_devices(cluster: Cluster) -> list[int]:
    """Of each node, if nothing else ran."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [int(min(node.get(device_resource(cluster), 0), node.get("CPU", 0))) for node in nodes]


def _gangs_with_room(cluster: Cluster) -> int:
    """Ray would wait for ever for a gang that cannot be."""
    resource, usable = device_resource(cluster), usable_devices(cluster)
    if not (worker_groups := cluster.copies_in(usable)):
        raise BadInput(
            f"cluster.devices={cluster.devices} needs {counted(cluster.nodes, 'node')} with "
            f"{counted(cluster.devices_on_a_node, resource)} each, but the Ray cluster's nodes have {usable}. "
            "Lower cluster.devices or cluster.devices_per_node, or add nodes."
        )
    return worker_groups
