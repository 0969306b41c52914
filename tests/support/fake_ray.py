"""Forked processes serve the few Ray calls that the Ray runner makes, with no Ray instance.

Everything of ours stays real: the pool, its retries and deadlines, and the class that runs in each
rank. An actor is a process, so any trainer can run in it, on several ranks, and it can be killed
or stopped.
"""

import inspect
import os
import threading
import traceback
from collections import deque
from contextlib import suppress
from types import SimpleNamespace

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayTaskError

from support.processes import FORK_SERVER

_changed = threading.Condition()


class Call:
    """A call holds an actor's result. For a method that yields, it is the stream of its results."""

    def __init__(self, *results):
        self.results = deque(results)
        self.is_over = False

    def is_ready(self):
        return bool(self.results) or self.is_over

    def __next__(self):
        with _changed:
            _changed.wait_for(self.is_ready)
            if not self.results:
                raise StopIteration
            return Call(self.results.popleft())


def wait(calls, *, num_returns=1, timeout=None):
    with _changed:
        _changed.wait_for(lambda: sum(call.is_ready() for call in calls) >= num_returns, timeout)
        ready = [call for call in calls if call.is_ready()][:num_returns]
    return ready, [call for call in calls if call not in ready]


def get(calls, *, timeout=None):
    if not isinstance(calls, list):
        return get([calls], timeout=timeout)[0]
    if wait(calls, num_returns=len(calls), timeout=timeout)[1]:
        raise GetTimeoutError
    results = [call.results[0] for call in calls]
    for result in results:
        if isinstance(result, ActorDiedError | RayTaskError):
            raise result
    return results


def _serve(connection, actor_class, arguments, environment, gpu_ids):
    """Run an actor's calls in order. This is the main function of its process."""
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS="1")
    ray.get_gpu_ids = lambda: gpu_ids
    ray.get_runtime_context = lambda: SimpleNamespace(get_node_id=lambda: "the only node")
    actor = actor_class(*arguments)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            name, args, kwargs = connection.recv()
            try:
                returned = getattr(actor, name)(*args, **kwargs)
                for result in returned if inspect.isgenerator(returned) else [returned]:
                    connection.send(("result", result))
            except Exception as error:
                connection.send(("raised", (name, traceback.format_exc(), error)))
            connection.send(("end", None))


class Actor:
    def __init__(self, actor_class, arguments, gpu_ids):
        self._connection, theirs = FORK_SERVER.Pipe()
        self._process = FORK_SERVER.Process(
            target=_serve, args=(theirs, actor_class, arguments, dict(os.environ), gpu_ids)
        )
        self._process.start()
        theirs.close()
        self._pending = deque()
        self._is_dead = False
        threading.Thread(target=self._receive, daemon=True).start()

    def __getattr__(self, name):
        return SimpleNamespace(remote=lambda *args, **kwargs: self._call(name, args, kwargs))

    def _call(self, name, args, kwargs):
        call = Call()
        with _changed:
            self._pending.append(call)
            if self._is_dead:
                self._fail_pending_calls()
        with suppress(OSError):  # the receiving thread reports the death
            self._connection.send((name, args, kwargs))
        return call

    def _receive(self):
        with suppress(EOFError, OSError):
            while True:
                kind, content = self._connection.recv()
                with _changed:
                    if kind == "end":
                        self._pending.popleft().is_over = True
                    elif kind == "raised":
                        self._pending[0].results.append(RayTaskError(*content))
                    else:
                        self._pending[0].results.append(content)
                    _changed.notify_all()
        with _changed:
            self._is_dead = True
            self._fail_pending_calls()

    def _fail_pending_calls(self):
        while self._pending:
            call = self._pending.popleft()
            call.results.append(ActorDiedError())
            call.is_over = True
        _changed.notify_all()

    def is_alive(self):
        return self._process.is_alive()

    def kill(self):
        self._process.kill()
        self._process.join()


class FakeRay:
    """This is a running Ray cluster of one node. Set `devices` before a sweep to resize it."""

    def __init__(self):
        self.devices = 64
        self.actors = []  # every actor that was ever started
        self._groups = []

    def install(self, monkeypatch):
        replacements = {
            "is_initialized": lambda: True,  # autotune uses the instance of a program that has one
            "nodes": self._nodes,
            "remote": self._remote,
            "get": get,
            "wait": wait,
            "kill": Actor.kill,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(ray, name, replacement)
        module = "autotune.tuning.runners.ray.worker_group"
        monkeypatch.setattr(f"{module}.placement_group", self._placement_group)
        monkeypatch.setattr(f"{module}.remove_placement_group", self._groups.remove)

    def close(self):
        for actor in self.actors:
            actor.kill()

    def _nodes(self):
        return [{"Alive": True, "Resources": {"CPU": self.devices, "GPU": self.devices}}]

    def _placement_group(self, bundles, strategy, bundle_label_selector):
        wanted = int(sum(bundle["CPU"] for bundle in bundles))
        taken = {device for group in self._groups for device in group.devices}
        free = [device for device in range(self.devices) if device not in taken]
        group = SimpleNamespace(
            devices=deque(free[:wanted]), wait=lambda timeout_s: len(free) >= wanted
        )
        self._groups.append(group)
        return group

    def _remote(self, actor_class):
        def options(*, num_gpus, scheduling_strategy, **_):
            devices = scheduling_strategy.placement_group.devices
            gpu_ids = [devices[0]] if num_gpus else []
            devices.rotate(-1)  # the group's next actor gets its next device
            return SimpleNamespace(
                remote=lambda *arguments: self._start(actor_class, arguments, gpu_ids)
            )

        return SimpleNamespace(options=options)

    def _start(self, actor_class, arguments, gpu_ids):
        self.actors.append(Actor(actor_class, arguments, gpu_ids))
        return self.actors[-1]
