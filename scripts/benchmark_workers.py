"""Measure the share of their time that 64 workers spend in trials, which only sleep.

    .venv/bin/python scripts/benchmark_workers.py [--workers 64] [--trial-s 60] [--waves 3]

It counts from when the last worker begins its first trial until the last trial begins. Ray, the
search, the study and MLflow are all real.
"""

import contextlib
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmark_common import new_parser

import autotune
from autotune.schema.run import Event, Rank, Run, Started, Step

SWEEP = (
    "model=tiny cluster=cpu cluster.devices=1 cluster.memory=1GiB memory=all "
    "model.ffn_hidden=range(32,288,32) trainer=full trainer.entry=benchmark_workers.sleep_through "
    "search.tolerance=0 search.repeats=0 search.prune=false"
)


def sleep_through(run: Run, rank: Rank) -> Iterator[Event]:
    """Stand in for a trainer: sleep through each step, and write when the trial began and ended."""
    start_s = time.time()
    time_s = float(os.environ["TRIAL_S"]) / run.steps
    yield Started(device_name="stand-in", peak_flops_per_s=1e12)
    for number in range(1, run.steps + 1):
        time.sleep(time_s)
        if number == run.steps:
            Path(os.environ["SPANS"], uuid.uuid4().hex).write_text(f"{start_s} {time.time()}")
        yield Step(
            number=number, loss=1, grad_norm=1, time_s=time_s, warmup=number == 1, peak_bytes=2**20
        )


@contextlib.contextmanager
def ray_cluster(cpus: int) -> Iterator[str]:
    """Start a local Ray cluster, and yield its address.

    A sweep's own instance has only as many workers as the machine has cores.
    """
    from autotune.tuning.runners.ray.connection import prepare_environment

    prepare_environment(None)
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # The API server would query cloud-metadata addresses.
    with mock.patch.object(Node, "start_api_server"):
        cluster = Cluster()
        cluster.add_node(
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=2**28,
        )
    try:
        yield cluster.address
    finally:
        cluster.shutdown()


def run_sweep(workers: int, trials: int, trial_s: float) -> list[tuple[float, ...]]:
    """Run the sweep, and return when each trial began and ended, the earliest first."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        spans = Path(folder, "spans")
        spans.mkdir()
        os.environ.update(
            TRIAL_S=str(trial_s), SPANS=str(spans), PYTHONPATH=str(Path(__file__).parent)
        )
        with ray_cluster(workers) as address:
            size = [f"search.concurrency={workers}", f"search.trials={trials}"]
            autotune.sweep(*SWEEP.split(), *size, f"ray.address={address}")
        return sorted(tuple(map(float, file.read_text().split())) for file in spans.iterdir())


def main() -> None:
    """Print how busy the workers were."""
    parser = new_parser(__doc__)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--trial-s", type=float, default=60)
    parser.add_argument("--waves", type=int, default=3, help="trials for each worker")
    arguments = parser.parse_args()

    workers = arguments.workers
    trials = workers * arguments.waves
    spans_s = run_sweep(workers, trials, arguments.trial_s)
    assert len(spans_s) == trials, len(spans_s)
    from_s = spans_s[workers - 1][0]
    until_s = spans_s[-1][0]
    busy_s = sum(max(0, min(end_s, until_s) - max(start_s, from_s)) for start_s, end_s in spans_s)
    print(
        f"{workers} workers, {trials} trials of {arguments.trial_s:g} s: "
        f"busy {busy_s / workers / (until_s - from_s):.1%} of the time. "
        f"The first {workers} were handed out in {from_s - spans_s[0][0]:.1f} s."
    )


if __name__ == "__main__":
    main()
