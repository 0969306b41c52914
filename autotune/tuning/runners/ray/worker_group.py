"""A worker group has one Ray actor for each of a job's devices, which are reserved together."""

import time
import uuid
from collections import defaultdict, deque
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from autotune.schema.cluster import Cluster
from autotune.schema.errors import AutotuneError
from autotune.schema.rank_pools import rank_pools
from autotune.schema.run import Rank, Run
from autotune.tuning.runners.interrupts import interruptible
from autotune.tuning.runners.ray.pool_nodes import PoolNodes, device_resource, find_pools
from autotune.tuning.runners.ray.rank import RankActor, RankEnvironment, WorkerLocation
from autotune.tuning.runners.ray.rank_logs import RankLog

EventStream = Any
"""Ray's generator of references to one rank's events."""

ANSWER_TIMEOUT_S = 30
"""An idle actor that takes longer than this to answer may have been stopped, and counts as dead."""
PLACEMENT_POLL_S = 2


class WorkerLost(AutotuneError):
    """A worker died between runs."""


class _Bundle(NamedTuple):
    """A bundle is the devices that a worker group reserves on one node."""

    pool: str | None
    devices: int
    resources: dict[str, float]
    labels: dict[str, str]


def _bundles(cluster: Cluster) -> list[_Bundle]:
    """Return a bundle for each of the job's nodes. Those of a mixed cluster are tied to pools.

    A bundle is never split over nodes, and tp divides its size, so no tensor-parallel group is
    split either.
    """

    def of_one_kind(part: Cluster, name: str | None, marks: PoolNodes) -> list[_Bundle]:
        size = part.devices_on_a_node
        devices = dict.fromkeys(("CPU", device_resource(part)), float(size))
        return [_Bundle(name, size, {**marks.resources, **devices}, {**marks.labels})] * part.nodes

    if not cluster.pools:
        return of_one_kind(cluster, None, PoolNodes(nodes=()))
    return [
        bundle
        for name, nodes in find_pools(cluster, ray.nodes()).items()
        for bundle in of_one_kind(cluster.pool(name), name, nodes)
    ]


class WorkerGroup:
    """A worker group keeps its devices until it is released, though its actors may be replaced.

    It starts in three phases: `spawn`, `load` and `wait_until_warm`. They are separate so that
    many groups can go through each phase at once.
    """

    @interruptible
    def __init__(
        self, cluster: Cluster, entry: str, start_timeout_s: float, environment: RankEnvironment
    ) -> None:
        """Ask Ray for the devices, without waiting for them."""
        self._cluster = cluster
        self._entry = entry
        self._start_timeout_s = start_timeout_s
        self._environment = environment
        self._bundles = _bundles(cluster)
        self._placement = placement_group(
            [bundle.resources for bundle in self._bundles],
            strategy="PACK",
            bundle_label_selector=[bundle.labels for bundle in self._bundles],
        )
        self._bundle_of_actor = [
            index for index, bundle in enumerate(self._bundles) for _ in range(bundle.devices)
        ]
        self.size = cluster.devices
        self._actors: list[Any] = []
        self._ranks: list[Any] = []  # the actors, in the order of the last run's ranks
        self._locations: list[WorkerLocation] = []
        self._loading: list[Any] = []

    @interruptible
    def is_placed(self, timeout_s: float) -> bool:
        """Return whether Ray has reserved the devices, after waiting up to `timeout_s` for that."""
        return bool(self._placement.wait(timeout_s))

    @interruptible
    def spawn(self) -> None:
        """Begin to start an actor on each device."""
        actor_class: Any = ray.remote(RankActor)
        gpus_per_actor = 0 if self._cluster.platform == "cpu" else 1

        def spawn_in(bundle_index: int) -> Any:
            strategy = PlacementGroupSchedulingStrategy(self._placement, bundle_index)
            return actor_class.options(
                num_cpus=1, num_gpus=gpus_per_actor, scheduling_strategy=strategy
            ).remote()

        self._actors = [spawn_in(index) for index in self._bundle_of_actor]

    def load(self) -> None:
        """Wait until the actors have started, and have them begin to import the trainer."""
        self._locations = self._get(self._ask_locations())
        platform = self._cluster.platform
        self._loading = [
            actor.load.remote(self._entry, platform, self._node_gpus(location), self._environment)
            for actor, location in zip(self._actors, self._locations, strict=True)
        ]

    def wait_until_warm(self) -> None:
        """Wait until every actor has imported the trainer."""
        self._get(self._loading)

    def new_log(self, index: int) -> RankLog:
        """Have one actor print to a new file from here on, and return where that file is."""
        location = self._locations[index]
        path = f"{location.scratch}/autotune-{uuid.uuid4().hex}.log"
        self._actors[index].print_to.remote(path)
        return RankLog(location.node_id, location.host, path)

    def actors_by_rank(self, run: Run) -> list[int]:
        """Return the index of each rank's actor. On a mixed cluster, it is of the rank's pool."""
        if not self._cluster.pools:
            return list(range(self.size))
        unused: dict[str | None, deque[int]] = defaultdict(deque)
        for actor_index, bundle_index in enumerate(self._bundle_of_actor):
            unused[self._bundles[bundle_index].pool].append(actor_index)
        return [unused[pool].popleft() for pool in rank_pools(run.problem, run.recipe)]

    def start(self, run: Run, pause_after_step: int | None) -> list[EventStream]:
        """Begin a run on every rank, and return each rank's stream of events."""
        one_node = len({location.node_id for location in self._locations}) == 1
        actor_indices = self.actors_by_rank(run)
        self._ranks = [self._actors[index] for index in actor_indices]
        [rendezvous] = self._get([self._ranks[0].rendezvous.remote(one_node)])
        shared_run = run if one_node else ray.put(run)
        streams = []
        for index, actor in enumerate(self._ranks):
            device_index = self._device_index(actor_indices[index])
            rank = Rank(index=index, device_index=device_index, rendezvous=rendezvous)
            streams.append(actor.train.remote(shared_run, rank, pause_after_step))
        return streams

    def start_alone(self, run: Run, entry: str, index: int) -> EventStream:
        """Begin a run of one device on one actor, and return its stream of events."""
        return self._actors[index].train_alone.remote(run, self._device_index(index), entry)

    def resume(self, *, stop: bool) -> list[EventStream]:
        """Let paused ranks go on to the end of the run, or with `stop` straight to its teardown."""
        return [actor.resume.remote(stop) for actor in self._ranks]

    @interruptible
    def kill(self) -> None:
        """Kill the actors, but keep their devices."""
        for actor in self._actors:
            ray.kill(actor)
        self._actors, self._ranks = [], []

    @interruptible
    def release(self) -> None:
        """Kill the actors, and give their devices back to the Ray cluster."""
        self.kill()
        remove_placement_group(self._placement)

    def revive(self, *, wait_for_nodes: bool) -> None:
        """Start new actors, if the last ones were killed or have died.

        With `wait_for_nodes`, another node has until `ray.start_timeout_s` to replace one that has
        left the Ray cluster. Without it, a node that has left is an error at once.
        """
        if self._is_alive():
            return
        self.kill()
        self.spawn()
        self._wait_for_actors(wait_for_nodes=wait_for_nodes)
        self.load()
        self.wait_until_warm()

    def _wait_for_actors(self, *, wait_for_nodes: bool) -> None:
        """Wait until all new actors answer, and raise `AutotuneError` if they cannot or are late.

        Ray takes seconds to see that a node has left, and then moves its bundle to one with room.
        """
        deadline_s = time.monotonic() + self._start_timeout_s
        answers = self._ask_locations()
        while True:
            _, unanswered = ray.wait(answers, num_returns=len(answers), timeout=PLACEMENT_POLL_S)
            if not unanswered:
                return
            is_late = time.monotonic() > deadline_s
            if (is_late or not wait_for_nodes) and not self.is_placed(PLACEMENT_POLL_S):
                message = "A node has left the Ray cluster, and no other had room"
                if wait_for_nodes:
                    message += f" within ray.start_timeout_s={self._start_timeout_s:g}"
                raise AutotuneError(f"{message}.")
            if is_late:
                raise self._start_timeout_error()

    def _start_timeout_error(self) -> AutotuneError:
        return AutotuneError(
            f"The workers did not start in ray.start_timeout_s={self._start_timeout_s:g}."
        )

    def _ask_locations(self) -> list[Any]:
        return [actor.location.remote() for actor in self._actors]

    def _is_alive(self) -> bool:
        try:
            return bool(ray.get(self._ask_locations(), timeout=ANSWER_TIMEOUT_S))
        except RayError:
            return False

    def _device_index(self, index: int) -> int:
        """Return the index of an actor's own GPU among those that it sees."""
        location = self._locations[index]
        if location.gpu_id is None:
            return 0
        return self._node_gpus(location).index(location.gpu_id)

    def _node_gpus(self, location: WorkerLocation) -> list[str]:
        """Return the IDs of all the group's GPUs on that location's node."""
        return sorted(
            other.gpu_id
            for other in self._locations
            if other.node_id == location.node_id and other.gpu_id is not None
        )

    def _get(self, references: list[Any]) -> list[Any]:
        """Return the results of actor calls, with Ray's errors turned into errors for the user."""
        try:
            return ray.get(references, timeout=self._start_timeout_s)
        except GetTimeoutError as error:
            raise self._start_timeout_error() from error
        except RayTaskError as error:
            raise AutotuneError(self._cannot_load(repr(error.cause))) from error
        except RayError as error:
            last_line = str(error).strip().splitlines()[-1]
            raise WorkerLost(self._cannot_load(last_line)) from error

    def _cannot_load(self, reason: str) -> str:
        return (
            f"A worker could not load trainer.entry={self._entry}: {reason}\n"
            "Every node needs autotune, torch and the trainer's module installed."
        )
