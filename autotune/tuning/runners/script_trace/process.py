"""Start the user's Python with a fake GPU in it, and have it trace one rank after another.

`trainers/script_trace/` is the other end.
"""

import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import psutil

from autotune.inputs.machine.cache import cache_folder
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB, format_bytes

MOST_MEMORY_BYTES = 4 * GIB
START_TIMEOUT_S = 600
POLL_S = 0.1
LOG = "log.txt"


@dataclass(frozen=True, kw_only=True)
class Script:
    """This is the program that trains, and the Python that it runs in."""

    framework: str
    python: Sequence[str]
    program: str
    is_module: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RankLaunch:
    """This is what one rank is started with. `trainers/script_trace/messages.py` has its twin."""

    arguments: Sequence[str]
    environment: Mapping[str, str]
    vocab: int
    import_paths: Sequence[str] = ()
    keeps_placeholders: bool = True


@dataclass(frozen=True, kw_only=True)
class TracedRank:
    """This is a rank's live tensors. A fake GPU has no workspaces, reserve or context."""

    at_start: dict[str, int]
    """The bytes of each category at the peak before the first step."""
    in_step: dict[str, int]
    """The same at the peak of the second step."""
    kinds: dict[str, int]
    """The latter by kind of tensor, which is named by its operator, shape and dtype."""
    between_steps_bytes: int
    stand_ins: Sequence[str]
    """A phrase for each part of the real run that was replaced."""

    @property
    def at_peak(self) -> dict[str, int]:
        """The bytes of each category at the higher of the two peaks."""
        return max(self.in_step, self.at_start, key=lambda sizes: sum(sizes.values()))


@dataclass(frozen=True)
class Untraced:
    """This says why a rank has no trace."""

    status: Literal["unfollowed", "failed", "timeout"]
    reason: str
    """The settings that cannot be followed, or else what follows "The trace" in a sentence."""


def rank_variables(rank: int, cluster: Cluster) -> dict[str, str]:
    """Return what torchrun would set, for a rank that is the first on its node."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(cluster.devices),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": str(cluster.devices_on_a_node),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }


class TracingProcess:
    """This process stays warm between ranks. After a time-out, the next rank starts a new one."""

    def __init__(
        self, script: Script, cluster: Cluster, most_memory_bytes: int = MOST_MEMORY_BYTES
    ) -> None:
        self._script = script
        self._cluster = cluster
        self._most_memory_bytes = most_memory_bytes
        self._folder = tempfile.TemporaryDirectory(prefix="autotune-trace-")
        self._scratch = Path(self._folder.name)
        self._server: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the process unless it runs. Raise BadInput if that Python cannot fake a GPU."""
        if self._server:
            return
        python = shlex.join(self._script.python)
        try:
            self._server = self._started_server()
        except OSError as error:
            raise BadInput(f"trainer=trace cannot start `{python}`: {error.strerror}.") from error
        answer = self._ask(self._session(), START_TIMEOUT_S)
        reason = (
            f"it {answer.reason}" if isinstance(answer, Untraced) else answer.get("cannot_start")
        )
        if reason:
            self._stop()
            raise BadInput(
                f"trainer=trace runs your script in `{python}`, which cannot fake a GPU: {reason}. "
                "It needs torch and a C++ compiler. `autotune plan` estimates without them."
            )

    def trace(self, launch: RankLaunch, timeout_s: float, log: Path) -> TracedRank | Untraced:
        """Trace one rank, and append what it printed to the log."""
        self.start()
        try:
            answer = self._ask(asdict(launch), timeout_s)
            return answer if isinstance(answer, Untraced) else self._result_of(answer)
        finally:
            with log.open("ab") as file:
                file.write((self._scratch / LOG).read_bytes())
            os.truncate(self._scratch / LOG, 0)
            # Each rank finds the user's folders as they are, without what the last one wrote.
            shutil.rmtree(self._scratch / "mirror", ignore_errors=True)

    def close(self) -> None:
        """End the process, and remove its scratch folder."""
        self._stop()
        self._folder.cleanup()

    def _started_server(self) -> subprocess.Popen[bytes]:
        start = Path(str(resources.files("autotune.trainers")), "script_trace", "start.py")
        variables = {**os.environ, **self._script.environment, "OMP_NUM_THREADS": "1"}
        with (self._scratch / LOG).open("ab") as log:
            return subprocess.Popen(
                [*self._script.python, "-B", "-u", str(start)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=variables,
                start_new_session=True,  # Ctrl-C is for the driver to handle.
            )

    def _session(self) -> dict[str, Any]:
        cluster, script = self._cluster, self._script
        # The frameworks choose their kernels by the compute capability.
        major = 10 if "mxfp8" in cluster.formats else 9 if "fp8" in cluster.formats else 8
        name = cluster.device.upper()
        return {
            "framework": script.framework,
            "program": script.program,
            "is_module": script.is_module,
            "properties": {"name": name, "total_memory": cluster.memory_bytes, "major": major},
            "scratch": str(self._scratch),
            "cache": str((cache_folder() or self._scratch).absolute() / "fake-gpu"),
        }

    def _ask(self, question: dict[str, Any], timeout_s: float) -> dict[str, Any] | Untraced:
        """Return the answer. A process that gives none within its limits is ended."""
        server = self._server
        assert server and server.stdin and server.stdout
        with suppress(BrokenPipeError):
            os.write(server.stdin.fileno(), json.dumps(question).encode() + b"\n")
        deadline_s = time.monotonic() + timeout_s
        while not select.select([server.stdout], [], [], POLL_S)[0]:
            if time.monotonic() > deadline_s:
                self._stop()
                return Untraced("timeout", "did not end by its deadline")
            if _largest_process_bytes(server.pid) > self._most_memory_bytes:
                self._stop()
                limit = format_bytes(self._most_memory_bytes)
                return Untraced("failed", f"took over {limit} of this machine's memory")
        if line := server.stdout.readline():
            return dict(json.loads(line))
        self._stop()
        return Untraced("failed", f"ended, and said: {self._last_line()}")

    def _result_of(self, answer: dict[str, Any]) -> TracedRank | Untraced:
        if "memory" in answer:
            return TracedRank(**answer["memory"], stand_ins=answer["stand_ins"])
        if "unfollowed" in answer:
            return Untraced("unfollowed", "; or ".join(answer["unfollowed"]))
        said = f", and said: {self._last_line()}" if answer.get("is_in_log") else ""
        return Untraced("failed", " ".join(answer["error"].split()).rstrip(".") + said)

    def _last_line(self) -> str:
        lines = (self._scratch / LOG).read_text(errors="replace").strip().splitlines()
        return lines[-1].rstrip(".") if lines else "nothing"

    def _stop(self) -> None:
        if self._server:
            with suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL)
            self._server.communicate()
            self._server = None


def _largest_process_bytes(pid: int) -> int:
    """Return the largest resident size in a tree of processes. A fork shares its parent's pages."""
    sizes_bytes = [0]
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            sizes_bytes.append(process.memory_info().rss)
    return max(sizes_bytes)
