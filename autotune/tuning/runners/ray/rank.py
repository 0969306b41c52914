"""The actor that is one rank of a gang. It stays warm from trial to trial."""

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
class Place:
    node_id: str
    gpu_id: str | None
    host: str
    scratch: str  # a folder on that host


@dataclass(frozen=True, kw_only=True)
class RankEnvironment:
    """What a rank needs in its environment before it imports torch."""

    variables: Mapping[str, str]  # the driver's settings of torch and the network
    expandable_segments: bool


class RankActor:
    _trainer: Trainer
    _is_first: bool
    _events: Generator[Event, None, None]

    def place(self) -> Place:
        gpu_ids = ray.get_gpu_ids()
        return Place(
            node_id=ray.get_runtime_context().get_node_id(),
            gpu_id=str(gpu_ids[0]) if gpu_ids else None,
            host=socket.gethostname(),
            scratch=os.environ.get(supervisor.MARK)
            or tempfile.gettempdir(),  # our own instance's is always removed
        )

    def load(
        self,
        entry: str,
        platform: Platform,
        visible_gpu_ids: list[str],
        environment: RankEnvironment,
    ) -> None:
        """Import the trainer. The environment is set first, because torch and the GPU's driver read it only once."""
        os.environ.update(environment.variables)
        if environment.expandable_segments:
            os.environ.update(allocator_default(platform, os.environ))
        # Ray shows an actor its own GPU alone, but NCCL needs to see its peers on the node to reach them directly.
        os.environ["HIP_VISIBLE_DEVICES" if platform == "rocm" else "CUDA_VISIBLE_DEVICES"] = (
            ",".join(visible_gpu_ids)
        )
        if platform == "rocm":
            os.environ.pop(
                "CUDA_VISIBLE_DEVICES", None
            )  # HIP reads this one too, and the two must not disagree
        self._trainer = resolve_name(entry)
        gc.freeze()  # so that a collection between trials need not walk all of torch

    def print_to(self, path: str) -> None:
        rank_logs.print_to(path)

    def rendezvous(self, one_node: bool) -> Rendezvous:
        """A fresh meeting point. Called on rank 0."""
        if one_node:
            return FileRendezvous(
                path=str(Path(tempfile.gettempdir()) / f"autotune-{uuid.uuid4().hex}")
            )
        host = ray.util.get_node_ip_address()
        listener = socket.create_server(
            (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
        return SocketRendezvous(
            host=host, port=listener.getsockname()[1], listen_fd=listener.detach()
        )

    def train(self, run: Run, rank: Rank, pause_after_step: int | None) -> Iterator[Event]:
        """All ranks pause at the same step, so that all can then stop and none is left waiting in a collective."""
        self._events, self._is_first = _all_events(self._trainer, run, rank), rank.index == 0
        yield from self._worth_sending(pause_after_step)

    def train_alone(self, run: Run, device_index: int, entry: str) -> Iterator[Event]:
        """A run of one device, in another trainer."""
        rank = Rank(index=0, device_index=device_index, rendezvous=self.rendezvous(one_node=True))
        yield from _all_events(lambda *arguments: resolve_name(entry)(*arguments), run, rank)

    def go_on(self, stop: bool) -> Iterator[Event]:
        if stop:
            self._events.close()
        yield from self._worth_sending(None)

    def _worth_sending(self, last_step: int | None) -> Iterator[Event]:
        """Every rank has the same figures, so only rank 0 sends them."""
        for event in self._events:
            if self._is_first or isinstance(event, Failure):
                yield event
            if isinstance(event, Step) and event.number == last_step:
                return


def _all_events(trainer: Trainer, run: Run, rank: Rank) -> Generator[Event, None, None]:
    try:
        yield from trainer(run, rank)
    except Exception as error:
        yield Failure(
            status="failed",
            message=f"{type(error).__name__}: {error}",
            traceback=traceback.format_exc(),
        )
