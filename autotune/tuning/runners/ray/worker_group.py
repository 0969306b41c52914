"""A gang: one actor for each of a job's devices, reserved together."""

import time
import uuid
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from autotune.schema.cluster import Cluster
from autotune.schema.errors import AutotuneError
from autotune.schema.run import Rank, Run
from autotune.tuning.runners.interrupts import interruptible
from autotune.tuning.runners.ray.rank import Place, RankActor, RankEnvironment
from autotune.tuning.runners.ray.rank_logs import RankLog

Stream = Any  # Ray's generator of references to one rank's events

ANSWER_S = 30  # for an idle actor, which may have been stopped
PLACEMENT_S = 2


class WorkerLost(AutotuneError):
    """It died between runs."""


def device_resource(cluster: Cluster) -> str:
    return "CPU" if cluster.platform == "cpu" else "GPU"


class WorkerGroup:
    """Each of `spawn`, `load` and `wait_until_warm` can be begun on many gangs before the next, to overlap them."""

    @interruptible
    def __init__(
        self, cluster: Cluster, entry: str, start_timeout_s: float, environment: RankEnvironment
    ) -> None:
        self._cluster, self._entry, self._start_timeout_s = cluster, entry, start_timeout_s
        self._environment = environment
        # A bundle is never split over nodes, and tp divides its size: so no tensor-parallel group is either.
        bundle = dict.fromkeys(("CPU", device_resource(cluster)), float(cluster.devices_on_a_node))
        self._group = placement_group([bundle] * cluster.nodes, strategy="PACK")
        self.size = cluster.devices
        self._actors: list[Any] = []
        self._places: list[Place] = []
        self._loading: list[Any] = []

    @interruptible
    def is_placed(self, timeout_s: float) -> bool:
        return bool(self._group.wait(timeout_s))

    @interruptible
    def spawn(self) -> None:
        actor_class: Any = ray.remote(RankActor)
        self._actors = [
            actor_class.options(
                num_cpus=1,
                num_gpus=int(self._cluster.platform != "cpu"),
                scheduling_strategy=PlacementGroupSchedulingStrategy(
                    self._group, rank // self._cluster.devices_on_a_node
                ),
            ).remote()
            for rank in range(self._cluster.devices)
        ]

    def load(self) -> None:
        self._places = self._get([actor.place.remote() for actor in self._actors])
        self._loading = [
            actor.load.remote(
                self._entry, self._cluster.platform, self._gpus_beside(place), self._environment
            )
            for actor, place in zip(self._actors, self._places, strict=True)
        ]

    def wait_until_warm(self) -> None:
        self._get(self._loading)

    def new_log(self, index: int) -> RankLog:
        """Have one actor print to a new file from now on."""
        place = self._places[index]
        log = RankLog(place.node_id, place.host, f"{place.scratch}/autotune-{uuid.uuid4().hex}.log")
        self._actors[index].print_to.remote(log.path)
        return log

    def start(self, run: Run, pause_after_step: int | None) -> list[Stream]:
        """Begin a run on every rank."""
        one_node = len({place.node_id for place in self._places}) == 1
        [rendezvous] = self._get([self._actors[0].rendezvous.remote(one_node)])
        shared_run = run if one_node else ray.put(run)
        streams = []
        for index, (actor, place) in enumerate(zip(self._actors, self._places, strict=True)):
            rank = Rank(index=index, device_index=self._device_index(place), rendezvous=rendezvous)
            streams.append(actor.train.remote(shared_run, rank, pause_after_step))
        return streams

    def start_alone(self, run: Run, entry: str, index: int) -> Stream:
        """Begin a run of one device, on that actor alone."""
        return self._actors[index].train_alone.remote(
            run, self._device_index(self._places[index]), entry
        )

    def go_on(self, *, stop: bool) -> list[Stream]:
        """After the pause: to the end of the run, or straight to its teardown."""
        return [actor.go_on.remote(stop) for actor in self._actors]

    @interruptible
    def kill(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._actors = []

    @interruptible
    def release(self) -> None:
        self.kill()
        remove_placement_group(self._group)

    def revive(self, *, patient: bool) -> None:
        """New actors, if the last ones were killed or have died since. If patient, it waits for a node that left."""
        if not self._is_alive():
            self.kill()
            self.spawn()
            self._wait_for_nodes(time.monotonic() + self._start_timeout_s, patient=patient)
            self.load()
            self.wait_until_warm()

    def _wait_for_nodes(self, end_s: float, *, patient: bool) -> None:
        """Ray takes seconds to see that a node has left, and then moves its bundle if another has room."""
        answers = [actor.place.remote() for actor in self._actors]
        while ray.wait(answers, num_returns=len(answers), timeout=PLACEMENT_S)[1]:
            is_late = time.monotonic() > end_s
            if (is_late or not patient) and not self.is_placed(PLACEMENT_S):
                waited = f" within ray.start_timeout_s={self._start_timeout_s:g}" * patient
                raise AutotuneError(
                    f"A node has left the Ray cluster, and no other had room{waited}."
                )
            if is_late:
                raise self._too_slow()

    def _too_slow(self) -> AutotuneError:
        return AutotuneError(
            f"The workers did not start in ray.start_timeout_s={self._start_timeout_s:g}."
        )

    def _device_index(self, place: Place) -> int:
        return 0 if place.gpu_id is None else self._gpus_beside(place).index(place.gpu_id)

    def _gpus_beside(self, place: Place) -> list[str]:
        return sorted(
            other.gpu_id
            for other in self._places
            if other.node_id == place.node_id and other.gpu_id is not None
        )

    def _is_alive(self) -> bool:
        try:
            return bool(ray.get([actor.place.remote() for actor in self._actors], timeout=ANSWER_S))
        except RayError:
            return False

    def _get(self, references: list[Any]) -> list[Any]:
        try:
            return ray.get(references, timeout=self._start_timeout_s)
        except GetTimeoutError as error:
            raise self._too_slow() from error
        except RayError as error:
            reason = (
                repr(error.cause)
                if isinstance(error, RayTaskError)
                else str(error).strip().splitlines()[-1]
            )
            raise (AutotuneError if isinstance(error, RayTaskError) else WorkerLost)(
                f"A worker could not load trainer.entry={self._entry}: {reason}\n"
                "Every node needs autotune, torch and the trainer's module installed."
            ) from error
