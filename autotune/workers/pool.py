"""Gangs on devices of their own, each running one trial at a time."""

import time
from collections.abc import Iterable, Iterator, Sequence

import ray

from autotune.schema.cluster import Cluster
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.outcome import Outcome
from autotune.schema.run import Checkpoint, Run, Step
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
        end_s = time.monotonic() + timeout_s
        seats, outcomes = [gang for gang in self._idle for _ in range(gang.size)], list[Outcome]()
        while wave := list(zip(runs[len(outcomes) :], seats, strict=False)):
            flights, left_s = [], end_s - time.monotonic()
            for gang in self._idle:
                its = [run for run, seat in wave if seat is gang]
                streams = gang.start_alone(its, entry) if its else []
                flights += [Flight(gang, run, left_s, None, each) for run, each in zip(its, streams, strict=True)]
            # One that crashed would take its gang down as it lands, so all land together.
            while flying := [flight for flight in flights if not flight.is_over]:
                _wait_for_events(flying)
                for flight in flying:
                    flight.receive_all()
            outcomes += [flight.land() for flight in flights]
        return outcomes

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


def _wait_for_events(flights: Iterable[Flight]) -> None:
    ray.wait([stream for flight in flights for stream in flight.streams], timeout=POLL_S)
    raise_if_interrupted()


@interruptible
def _gangs_with_room(cluster: Cluster) -> int:
    """How many gangs the nodes could hold if nothing else ran. Ray would wait for ever for one that cannot be."""
    resource = device_resource(cluster)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    usable = [int(min(node.get(resource, 0), node.get("CPU", 0))) for node in nodes]
    gangs = sum(devices // cluster.devices_on_a_node for devices in usable) // cluster.nodes
    if not gangs:
        raise BadInput(
            f"cluster.devices={cluster.devices} needs {counted(cluster.nodes, 'node')} with "
            f"{counted(cluster.devices_on_a_node, resource)} each, but the Ray cluster's nodes have {usable}. "
            "Lower cluster.devices or cluster.devices_per_node, or add nodes."
        )
    return gangs
