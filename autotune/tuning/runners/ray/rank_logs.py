"""What each Ray rank prints in a run. It goes to a file on the rank's node, so that it outlives a rank that dies."""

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

MOST_BYTES = 2**18  # of one rank's log
FETCH_TIMEOUT_S = 20
RAYS_MARKERS = (":task_name:", ":actor_name:", ":job_id:")


@dataclass(frozen=True)
class RankLog:
    node_id: str
    host: str
    path: str


def print_to(path: str) -> None:
    """Send this process's output to a file, with that of the C libraries."""
    sys.stdout.flush()
    sys.stderr.flush()
    with (
        suppress(OSError),
        Path(path).open("ab") as file,
    ):  # a node with a full disk can still train
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


@interruptible
def collect(logs: Mapping[int, RankLog]) -> dict[int, str]:
    """Return the text of each rank that printed anything, and remove the files. A node that is gone has none."""
    ranks_by_node: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, log in logs.items():
        ranks_by_node[log.node_id, log.host].append(rank)
    texts: dict[int, str] = {}
    fetches = {}
    for (node_id, host), ranks in ranks_by_node.items():
        paths = [logs[rank].path for rank in ranks]
        if host == gethostname():
            texts.update(zip(ranks, _take(paths), strict=True))
        else:
            on_its_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
            fetches[
                ray.remote(_take).options(num_cpus=0, scheduling_strategy=on_its_node).remote(paths)
            ] = ranks
    if fetches:
        answered, _ = ray.wait(list(fetches), num_returns=len(fetches), timeout=FETCH_TIMEOUT_S)
        for fetch in answered:
            with suppress(RayError):
                texts.update(zip(fetches[fetch], ray.get(fetch), strict=True))
    return {rank: text for rank, text in sorted(texts.items()) if text.strip()}


def _take(paths: Sequence[str]) -> list[str]:
    texts = []
    for path in map(Path, paths):
        try:
            lines = excerpt_of(path, MOST_BYTES).splitlines(keepends=True)
            path.unlink()
        except OSError:  # the rank died before it made the file
            lines = []
        texts.append("".join(line for line in lines if not line.startswith(RAYS_MARKERS)))
    return texts


def save(texts: Mapping[int, str], folder: Path) -> None:
    folder.mkdir(parents=True)
    for rank, text in texts.items():
        (folder / f"rank-{rank}.log").write_text(text, encoding="utf-8")
