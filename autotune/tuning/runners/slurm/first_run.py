"""A hooked command's first run is a job too."""

import hashlib
import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from autotune.inputs.source_files import digest_of, source_files
from autotune.schema.observer import Observer
from autotune.schema.request import Request
from autotune.schema.run import Failure
from autotune.schema.sweep_files import FIRST_RUN, TRIALS
from autotune.schema.template import Command
from autotune.schema.units import counted, rounded
from autotune.storage.conditions import conditions_of
from autotune.storage.folder import STUDY
from autotune.tuning.runners.deadlines import first_run_allowance_s
from autotune.tuning.runners.hook.running import HookedCommand
from autotune.tuning.runners.slurm.job import Job
from autotune.tuning.runners.slurm.queue import Queue
from autotune.tuning.runners.slurm.records import Subject

DEFAULT_TIMEOUT_S = 29 * 60  # so that the job fits a debugging partition's usual 30 minutes

Follow = Callable[..., HookedCommand]
"""It is given the started job and its `timeout_s`, and begins to read its output."""


def first_run_as_a_job(
    request: Request,
    folder: Path,
    observer: Observer,
    write_files: Callable[[], Command],
    follow: Follow,
) -> tuple[Failure | None, float]:
    """Return why the run did not reach its end, if it did not, and the seconds that it ran.

    `write_files` makes the folder anew, and returns the command.
    """
    cluster, sweep = request.problem.cluster, folder.parent
    subject = _subject_of(request)
    retries = request.launcher.retries
    # A driver may be killed after the first run, and before the sweep has a study.
    if not (sweep / STUDY).exists() and not folder.exists() and (sweep / FIRST_RUN).exists():
        (sweep / FIRST_RUN).rename(folder)
    # Any trials in the folder are about to be set aside, so their jobs are of no use.
    stale = [str(path.relative_to(sweep)) for path in sweep.glob(f"{TRIALS}/*")]
    with closing(Queue(request.launcher, sweep, observer, stored_logs=stale)) as queue:
        job = queue.take_over(subject, None)
        queue.cancel_left_behind()
        while True:
            if job is None:
                timeout_s = _announced_timeout_s(request, sweep, observer)
                job = queue.submit(
                    subject,
                    None,
                    write_files(),
                    folder=folder,
                    cluster=cluster,
                    timeout_s=timeout_s,
                    needs_hook=True,
                )
            failure = _watch(queue, job, follow, request.launcher.file_lag_s)
            running_s = job.running_s
            if failure is None or failure.status == "oom":
                queue.finish(job)
                return failure, running_s
            queue.discard(job)
            if not (failure.of_machine and retries):
                return failure, running_s
            observer.note(f"It runs again, since the machines may be at fault. {failure.message}")
            job, retries = None, retries - 1


def _subject_of(request: Request) -> Subject:
    """Return the subject of a job that is the same first run: of this command, files and all."""
    trainer = request.trainer
    digests = [digest_of(path) for path in source_files(request)]
    facts = json.dumps([trainer.command, trainer.steps, digests, conditions_of(request)])
    return Subject(detail=f"first run with SHA-256 {hashlib.sha256(facts.encode()).hexdigest()}")


def _announced_timeout_s(request: Request, sweep: Path, observer: Observer) -> float:
    """Return the run's deadline, after telling the user what it may cost."""
    cluster = request.problem.cluster
    timeout_s = request.trainer.timeout_s or request.launcher.time_limit_s or DEFAULT_TIMEOUT_S
    timeout_s = min(timeout_s, first_run_allowance_s(request, sweep, cluster.devices))
    if cluster.platform != "cpu":
        most = rounded(cluster.devices * timeout_s / 3600)
        gpus = counted(cluster.devices, "GPU")
        observer.status(f"GPU-hours: at most {most} for this first run, on {gpus}.")
    return timeout_s


def _watch(queue: Queue, job: Job, follow: Follow, lag_s: float) -> Failure | None:
    while not (job.has_started or job.has_exited()):
        queue.wait()
    failure: Failure | None = Failure(status="failed", message="Its job did not start.")
    if job.has_started:
        running = follow(job, timeout_s=job.record.timeout_s)
        running.allow_for(job.running_s, lag_s)
        running.receive()
        while not running.is_over:
            queue.wait()
            running.receive()
        failure = running.end()
    queue.check_command_began(job)
    if failure and failure.status != "oom" and job.interruption:
        return Failure(status="failed", message=job.interruption, of_machine=True)
    return failure
