"""Capture what each Ray rank prints in a run.

It goes to a file on the rank's node, so that it outlives a rank that dies.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from socket import gethostname

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autotune.schema.excerpts import excerpt_of
from autotune.tuning.runners.interrupts import interruptible

MAX_LOG_BYTES = 2**18
FETCH_TIMEOUT_S = 20
RAY_MARKERS = (":task_name:", ":actor_name:", ":job_id:")
"""Ray starts its own lines in a worker's output with these."""


@dataclass(frozen=True)
class RankLog:
    """This is where one rank's log file is, in the Ray cluster."""

    node_id: str
    host: str
    path: str


def print_to(path: str) -> None:
    """Send this process's output to a file, with that of the C libraries."""
    sys.stdout.flush()
    sys.stderr.flush()
    # A node with a full disk can still train.
    with suppress(OSError), Path(path).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


@interruptible
def collect(logs: Mapping[int, RankLog]) -> dict[int, str]:
    """Return the text of each rank that printed anything, and remove the files.

    The ranks of a node that is gone are left out.
    """
    ranks_by_node: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, log in logs.items():
        ranks_by_node[log.node_id, log.host].append(rank)
    texts: dict[int, str] = {}
    ranks_by_fetch = {}
    for (node_id, host), ranks in ranks_by_node.items():
        paths = [logs[rank].path for rank in ranks]
        if host == gethostname():
            texts.update(zip(ranks, _read_and_remove(paths), strict=True))
        else:
            on_its_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
            task = ray.remote(_read_and_remove).options(num_cpus=0, scheduling_strategy=on_its_node)
            ranks_by_fetch[task.remote(paths)] = ranks
    if ranks_by_fetch:
        fetches = list(ranks_by_fetch)
        answered, _ = ray.wait(fetches, num_returns=len(fetches), timeout=FETCH_TIMEOUT_S)
        for fetch in answered:
            with suppress(RayError):
                texts.update(zip(ranks_by_fetch[fetch], ray.get(fetch), strict=True))
    return {rank: text for rank, text in sorted(texts.items()) if text.strip()}


def _read_and_remove(paths: Sequence[str]) -> list[str]:
    texts = []
    for path in map(Path, paths):
        try:
            lines = excerpt_of(path, MAX_LOG_BYTES).splitlines(keepends=True)
            path.unlink()
        except OSError:  # The rank died before it made the file.
            lines = []
        texts.append("".join(line for line in lines if not line.startswith(RAY_MARKERS)))
    return texts


def save(texts: Mapping[int, str], folder: Path) -> None:
    """Write each rank's text to a file of its own in a new folder."""
    folder.mkdir(parents=True)
    for rank, text in texts.items():
        (folder / f"rank-{rank}.log").write_text(text, encoding="utf-8")
