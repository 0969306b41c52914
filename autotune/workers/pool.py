"""Gangs on devices of their own, each running one trial at a time."""

import time
from collections.abc import Iterable, Iterator, Sequence

import ray

from autotune.schema.cluster import Cluster
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.outcome import Outcome
from autotune.schema.run import Checkpoint, Report, Run, Step
from autotune.schema.units import counted
from autotune.workers.flight import Flight
from autotune.workers.gang import Gang, device_resource
from autotune.workers.interrupts import POLL_S, interruptible, raise_if_interrupted

SPARE_GANG_WAIT_S = 2


class Pool:
    def __init__(self) -> None:
        self._idle: list[Gang] = []
        self._flights: dict[int, Flight] = {}

    @property
    def has_idle_gang(self) -> bool:
        return bool(self._idle)

    @property
    def busy(self) -> bool:
        return bool(self._flights)

    @property
    def idle_devices(self) -> int:
        return sum(gang.size for gang in self._idle)

    def grow(self, cluster: Cluster, entry: str, gangs: int, start_timeout_s: float) -> None:
        """Reserve and warm up one gang, and up to so many where devices are free."""
        for index in range(min(gangs, _gangs_with_room(cluster))):
            self._idle.append(Gang(cluster, entry, start_timeout_s))
            if not self._idle[-1].is_placed(SPARE_GANG_WAIT_S if index else start_timeout_s):
                self._idle.pop().release()
                break
        if not self._idle:
            raise AutotuneError(
                f"The Ray cluster did not have {counted(cluster.devices, 'device')} free within "
                f"ray.start_timeout_s={start_timeout_s:g}. Other jobs hold them."
            )
        for stage in (Gang.spawn, Gang.load, Gang.wait_until_warm):
            for gang in self._idle:
                stage(gang)

    def submit(self, number: int, run: Run, timeout_s: float, checkpoint: Checkpoint | None = None) -> None:
        self._flights[number] = Flight(self._idle[-1], run, timeout_s, checkpoint)
        self._idle.pop()

    def updates(self) -> Iterator[tuple[int, Step | Outcome]]:
        """What happens to each trial, by its number, until one ends and its gang is free."""
        in_flight = len(self._flights)
        while in_flight and len(self._flights) == in_flight:
            yield from self._poll()

    def side_by_side(self, runs: Sequence[Run], entry: str, timeout_s: float) -> list[Outcome]:
        """Runs of one device each, in another trainer, on all the idle devices. The time is for them all."""
        return [flight.land() for flight in self._flown_alone(runs, entry, timeout_s)]

    def reports_side_by_side(self, runs: Sequence[Run], entry: str, timeout_s: float) -> list[Report]:
        """The same, for a trainer that reports no steps."""
        return [flight.report() for flight in self._flown_alone(runs, entry, timeout_s)]

    def report(self, run: Run, timeout_s: float) -> Report:
        """Of one such run on a whole gang."""
        _fly([flight := Flight(self._idle[-1], run, timeout_s, None)])
        return flight.report()

    def _flown_alone(self, runs: Sequence[Run], entry: str, timeout_s: float) -> Iterator[Flight]:
        end_s, seats = time.monotonic() + timeout_s, [gang for gang in self._idle for _ in range(gang.size)]
        while wave := list(zip(runs, seats, strict=False)):
            flights, left_s = [], end_s - time.monotonic()
            for gang in self._idle:
                its = [run for run, seat in wave if seat is gang]
                streams = gang.start_alone(its, entry) if its else []
                flights += [Flight(gang, run, left_s, None, each) for run, each in zip(its, streams, strict=True)]
            _fly(flights)  # one that crashed would take its gang down as it lands, so all land together
            yield from flights
            runs = runs[len(wave) :]

    def _poll(self) -> Iterator[tuple[int, Step | Outcome]]:
        _wait_for_events(self._flights.values())
        for number, flight in list(self._flights.items()):
            yield from ((number, step) for step in flight.receive_all())
            flight.pass_checkpoint()
            if flight.is_over:
                outcome = flight.land()
                self._idle.append(self._flights.pop(number).gang)
                yield number, outcome

    def close(self) -> None:
        for gang in [*self._idle, *(flight.gang for flight in self._flights.values())]:
            gang.release()


def _fly(flights: Sequence[Flight]) -> None:
    while flying := [flight for flight in flights if not flight.is_over]:
        _wait_for_events(flying)
        for flight in flying:
            flight.receive_all()


def _wait_for_events(flights: Iterable[Flight]) -> None:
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
    if not (gangs := cluster.copies_in(usable)):
        raise BadInput(
            f"cluster.devices={cluster.devices} needs {counted(cluster.nodes, 'node')} with "
            f"{counted(cluster.devices_on_a_node, resource)} each, but the Ray cluster's nodes have {usable}. "
            "Lower cluster.devices or cluster.devices_per_node, or add nodes."
        )
    return gangs
