"""Ray workers run the user's command, each on devices of its own.

Importing this module does not import Ray, whose environment variables must be set first.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.inputs.commands.launchers import VISIBLE_GPUS_VARIABLES
from autotune.schema.cluster import Cluster
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.request import RaySettings
from autotune.schema.template import Command
from autotune.tuning.runners.command.process import (
    LocalProcess,
    Process,
    free_port,
)
from autotune.tuning.runners.interrupts import interruptible
from autotune.tuning.runners.ray.connection import connected, prepare_environment

LATE_WORKERS_S = 10
"""Once one worker has started, the others get this long. Other jobs may hold their devices."""
LOST_STATUS = -9


class CommandActor:
    """The actor holds its devices, and runs one command on them at a time."""

    def __init__(self, folder: str, environment: dict[str, str], has_gpus: bool) -> None:
        """`folder` and `environment` are the driver's, since the command expects the user's own."""
        self._folder = folder
        self._environment = environment
        self._process: LocalProcess | None = None
        if has_gpus:
            for name in VISIBLE_GPUS_VARIABLES:
                environment.pop(name, None)
                if name in os.environ:
                    environment[name] = os.environ[name]

    def visible_gpus(self) -> tuple[str | None, ...]:
        """Return the variables that name its GPUs."""
        return tuple(self._environment.get(name) for name in VISIBLE_GPUS_VARIABLES)

    def free_port(self) -> int:
        """Return a port that is free on its node."""
        return free_port()

    def start(self, command: Command, log: Path) -> str:
        """Start a command, and return "" or why it cannot be started."""
        try:
            os.chdir(self._folder)
            self._process = LocalProcess(command, log, self._environment)
        except OSError as error:
            return f"{error.filename}: {error.strerror}"
        return ""

    def ask(self, method: str) -> Any:
        """Return the result of one of the running command's methods."""
        return getattr(self._process, method)()


class Worker(Process):
    """This is the driver's handle on one actor, and on the command that it ran last."""

    def __init__(self, new_actor: Callable[[], Any], start_timeout_s: float) -> None:
        self._new_actor = new_actor
        self._start_timeout_s = start_timeout_s
        self.actor = new_actor()
        self._is_lost = False

    def visible_gpus(self) -> tuple[str | None, ...]:
        """Return the variables that name its GPUs."""
        return tuple(self._call("visible_gpus"))

    def free_port(self) -> int:
        """Return a port that is free on its node."""
        return int(self._call("free_port"))

    def start(self, command: Command, log: Path) -> Process:
        """Start a command on its devices."""
        if reason := self._call("start", command, log.absolute()):
            raise AutotuneError(
                f"A Ray worker cannot start the command. {reason}. "
                "Every node needs this folder and the sweep's, at the same paths."
            )
        return self

    def has_exited(self) -> bool:
        return bool(self._ask("has_exited", if_lost=True))

    def stop(self) -> int | None:
        status: int | None = self._ask("stop", if_lost=LOST_STATUS)
        return status

    def pids_with_torch(self) -> list[int]:
        return list(self._ask("pids_with_torch", if_lost=[]))

    @interruptible
    def _call(self, method: str, *arguments: Any) -> Any:
        """Call the actor between runs, after replacing it if it was lost."""
        import ray

        if self._is_lost:
            self.actor, self._is_lost = self._new_actor(), False
        try:
            result = getattr(self.actor, method).remote(*arguments)
            return ray.get(result, timeout=self._start_timeout_s)
        except ray.exceptions.RayError as error:
            raise AutotuneError(
                f"A Ray worker was lost: {error}\nRun the same command again to go on."
            ) from error

    @interruptible
    def _ask(self, method: str, if_lost: Any) -> Any:
        import ray

        if not self._is_lost:
            with suppress(ray.exceptions.RayError):
                return ray.get(self.actor.ask.remote(method), timeout=self._start_timeout_s)
            ray.kill(self.actor)
        self._is_lost = True
        return if_lost


@contextmanager
def command_workers(
    settings: RaySettings, cluster: Cluster, devices: int | None, most: int
) -> Iterator[list[Worker]]:
    """Yield up to `most` workers, each with this many of the cluster's kind of device.

    Without a number of `devices`, each takes a whole node of the Ray cluster, with any GPUs.
    """
    environment = dict(os.environ)  # before it has Ray's settings
    prepare_environment(settings.address, cluster.platform)
    import ray

    size = devices or 1
    with connected(settings, replace(cluster, devices=size, devices_per_node=size), most):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        most_gpus = int(max(node.get("GPU", 0) for node in nodes))
        has_gpus = cluster.platform != "cpu" if devices else most_gpus > 0
        size = devices or most_gpus or 1
        resource = "GPU" if has_gpus else "CPU"
        room = sum(int(node.get(resource, 0)) // size for node in nodes)
        if not room:
            raise BadInput(
                f"The command needs a node with {size} {resource}s, "
                f"and ray.address={settings.address} has none."
            )
        resources = {"num_gpus": size, "num_cpus": 1} if has_gpus else {"num_cpus": size}
        actor_class: Any = ray.remote(CommandActor)

        def new_actor() -> Any:
            return actor_class.options(**resources).remote(str(Path.cwd()), environment, has_gpus)

        workers = [Worker(new_actor, settings.start_timeout_s) for _ in range(min(most, room))]
        try:
            yield _those_that_start(workers, settings)
        finally:
            if settings.address:  # Our own instance takes its actors with it.
                for worker in workers:
                    ray.kill(worker.actor)


@interruptible
def _those_that_start(workers: list[Worker], settings: RaySettings) -> list[Worker]:
    import ray

    answers = [worker.actor.free_port.remote() for worker in workers]
    if not ray.wait(answers, timeout=settings.start_timeout_s)[0]:
        raise AutotuneError(
            "The Ray cluster did not have the command's devices free within "
            f"ray.start_timeout_s={settings.start_timeout_s:g}. Other jobs hold them."
        )
    ready, _ = ray.wait(answers, num_returns=len(answers), timeout=LATE_WORKERS_S)
    for worker, answer in zip(workers, answers, strict=True):
        if answer not in ready:
            ray.kill(worker.actor)
    return [worker for worker, answer in zip(workers, answers, strict=True) if answer in ready]
