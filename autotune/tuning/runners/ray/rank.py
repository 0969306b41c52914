"""Each rank of a worker group is a Ray actor, which stays warm from trial to trial."""

import gc
import os
import socket
import tempfile
import traceback
import uuid
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import ray

from autotune.schema.cluster import Platform
from autotune.schema.environment import allocator_default
from autotune.schema.run import (
    Event,
    Failure,
    FileRendezvous,
    Rank,
    Rendezvous,
    Run,
    SocketRendezvous,
    Step,
    Trainer,
)
from autotune.tuning.runners.ray import rank_logs, supervisor


@dataclass(frozen=True)
class WorkerLocation:
    """This is where Ray has put one actor."""

    node_id: str
    gpu_id: str | None
    host: str
    scratch: str
    """A folder on that host, for the actor's logs."""


@dataclass(frozen=True, kw_only=True)
class RankEnvironment:
    """A rank sets up its environment from this before it imports torch."""

    variables: Mapping[str, str]
    """The driver's settings of torch and of the network."""
    expandable_segments: bool
    """Whether torch's allocator should use expandable segments, unless the user has set it up."""


class RankActor:
    """The actor imports a trainer once, then calls it for each run and streams its events."""

    _trainer: Trainer
    _is_rank_zero: bool
    _events: Generator[Event, None, None]

    def location(self) -> WorkerLocation:
        """Return the node and the GPU that Ray has given this actor."""
        gpu_ids = ray.get_gpu_ids()
        return WorkerLocation(
            node_id=ray.get_runtime_context().get_node_id(),
            gpu_id=str(gpu_ids[0]) if gpu_ids else None,
            host=socket.gethostname(),
            # The folder of our own Ray instance is the better choice, since it is always removed.
            scratch=os.environ.get(supervisor.FOLDER_VARIABLE) or tempfile.gettempdir(),
        )

    def load(
        self,
        entry: str,
        platform: Platform,
        visible_gpu_ids: list[str],
        environment: RankEnvironment,
    ) -> None:
        """Set the environment, which torch and the GPU driver read once, and import the trainer."""
        os.environ.update(environment.variables)
        if environment.expandable_segments:
            os.environ.update(allocator_default(platform, os.environ))
        # Ray shows an actor its own GPU alone, but NCCL needs to see its peers on the node to
        # reach them directly.
        if platform == "rocm":
            os.environ["HIP_VISIBLE_DEVICES"] = ",".join(visible_gpu_ids)
            # HIP reads this variable too, and the two must not disagree.
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible_gpu_ids)
        self._trainer = resolve_name(entry)
        gc.freeze()  # A garbage collection between trials then need not walk all of torch.

    def print_to(self, path: str) -> None:
        """Send this actor's output to a file."""
        rank_logs.print_to(path)

    def rendezvous(self, one_node: bool) -> Rendezvous:
        """Return a new place for the ranks of one run to meet. Call this on rank 0."""
        if one_node:
            path = Path(tempfile.gettempdir()) / f"autotune-{uuid.uuid4().hex}"
            return FileRendezvous(path=str(path))
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        return SocketRendezvous(host=host, port=port, listen_fd=listener.detach())

    def train(self, run: Run, rank: Rank, pause_after_step: int | None) -> Iterator[Event]:
        """Yield the events of a run, to its end or until it pauses after `pause_after_step`.

        All ranks pause at the same step, so that all can stop and none is left in a collective.
        """
        self._events = _all_events(self._trainer, run, rank)
        self._is_rank_zero = rank.index == 0
        yield from self._events_to_send(pause_after_step)

    def train_alone(self, run: Run, device_index: int, entry: str) -> Iterator[Event]:
        """Yield the events of a run of one device, in the trainer that `entry` names."""

        def trainer(run: Run, rank: Rank) -> Iterator[Event]:
            # The import happens in here so that an error in it becomes the run's failure.
            named: Trainer = resolve_name(entry)
            return named(run, rank)

        rank = Rank(index=0, device_index=device_index, rendezvous=self.rendezvous(one_node=True))
        yield from _all_events(trainer, run, rank)

    def resume(self, stop: bool) -> Iterator[Event]:
        """Yield the rest of a paused run's events, or with `stop` tear the run down."""
        if stop:
            self._events.close()
        yield from self._events_to_send(None)

    def _events_to_send(self, last_step: int | None) -> Iterator[Event]:
        """Yield the events up to `last_step`.

        Every rank has the same figures, so any rank but 0 sends only its failures.
        """
        for event in self._events:
            if self._is_rank_zero or isinstance(event, Failure):
                yield event
            if isinstance(event, Step) and event.number == last_step:
                return


def _all_events(trainer: Trainer, run: Run, rank: Rank) -> Generator[Event, None, None]:
    """Yield the trainer's events, with any exception that it raises as a last `Failure`."""
    try:
        yield from trainer(run, rank)
    except Exception as error:
        yield Failure(
            status="failed",
            message=f"{type(error).__name__}: {error}",
            traceback=traceback.format_exc(),
        )
