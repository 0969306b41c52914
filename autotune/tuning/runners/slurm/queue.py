"""The queue submits, polls and cancels one sweep's jobs, and finds those of an earlier driver."""

import math
import re
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.launcher import LauncherSettings
from autotune.schema.observer import Observer
from autotune.schema.template import Command
from autotune.storage.files import write_text
from autotune.storage.folder import EARLIER
from autotune.storage.lost_time import record_lost_time
from autotune.tuning.runners.slurm import client
from autotune.tuning.runners.slurm.job import Job
from autotune.tuning.runners.slurm.records import (
    JobRecord,
    Subject,
    awaits_collection,
    records_in,
    write_record,
)
from autotune.tuning.runners.slurm.script import (
    BATCH_SCRIPT,
    TASK_SCRIPT,
    batch_script,
    marks_of,
    sbatch_options,
)
from autotune.tuning.runners.slurm.tasks import task_script, tasks_of

FILES_POLL_S = 1
FIRST_POLL_S = 2
"""After a job is submitted or fails, squeue is called this soon, and then ever less often."""
SILENCES_WORTH_A_NOTE = 3
CANCEL_ATTEMPTS = 3
ENDING_S = 300  # A job may take this long to leave the queue after its end.
PORTS = range(20_000, 30_000)  # below those that the system hands out by itself
VAGUE_REASON = "PartitionConfig"
SCHEDULER_PASS_S = 150
"""Slurm gives the vague reason until its scheduler, which runs each minute, names the limit."""
# A job that waits for one of these reasons would wait for ever.
SUGGESTIONS_BY_REASON = {
    r"PartitionTimeLimit|.*MaxWallDurationPerJob.*": (
        "Set launcher.time_limit_s to the longest that is allowed"
    ),
    r"PartitionNodeLimit|BadConstraints|(QOS|Assoc)(Max.*Per(Job|Node)|Min).*": (
        "Check cluster.devices, its devices_per_node, launcher.partition and launcher.constraint"
    ),
    VAGUE_REASON: "Check launcher.partition, launcher.time_limit_s and cluster.devices",
    r"Invalid(Account|QOS)|(Account|QOS)NotAllowed": "Check launcher.account and launcher.qos",
    r"DependencyNeverSatisfied": "Check launcher.sbatch",
}


class Queue:
    """One call of squeue covers all the sweep's jobs, and it asks for no others."""

    def __init__(
        self,
        settings: LauncherSettings,
        sweep: Path,
        observer: Observer,
        stored_logs: Collection[str] = (),
        waited: Callable[[float], None] | None = None,
    ) -> None:
        """`waited` is told of the seconds in which every job waits and none runs."""
        client.check_installed()
        self._settings = settings
        self._sweep = sweep
        self._observer = observer
        self._waited = waited
        self._numbers: dict[Job, int | None] = {}  # of the jobs that are being followed
        self._left_behind: list[Job] = []  # by an earlier driver, and not taken over yet
        self._to_cancel: list[Job] = []
        self._silences = 0
        self._next_poll_s = self._poll_interval_s = 0.0
        self._last_wait_s = time.monotonic()
        self._last_finish_s = -math.inf
        for folder, record in records_in(sweep):
            job = Job(folder, record, settings.file_lag_s)
            job.read_marks()
            if awaits_collection(sweep, folder, record, stored_logs):
                self._left_behind.append(job)
            elif folder.is_relative_to(sweep / EARLIER) and record.is_given_up:
                continue
            elif not job.has_ended:
                self._to_cancel.append(job)
        self._poll()

    def take_over(self, subject: Subject, number: int | None) -> Job | None:
        """Return the job that an earlier driver submitted for this very run, if there is one."""
        job = next((job for job in self._left_behind if job.record.subject == subject), None)
        if job:
            self._left_behind.remove(job)
            record_lost_time(self._sweep, job.record.name, 0)
            self._follow(job, number)
            self._tell(job, f"{job} was submitted earlier, and is taken over")
        return job

    def submit(
        self,
        subject: Subject,
        number: int | None,
        command: Command,
        *,
        folder: Path,
        cluster: Cluster,
        timeout_s: float,
        needs_hook: bool = False,
    ) -> Job:
        """Submit the command, whose files are in the folder. Raise BadInput if Slurm refuses it."""
        settings, token = self._settings, uuid.uuid4()
        name, port = f"autotune-{token.hex[:12]}", PORTS[token.int % len(PORTS)]
        timeout_s = min(timeout_s, settings.time_limit_s or timeout_s)
        tasks = tasks_of(command, settings, cluster)
        began = marks_of(folder.absolute(), name).began
        task = task_script(command, tasks, cluster, port, began, needs_hook=needs_hook)
        write_text(folder / TASK_SCRIPT, task)
        write_text(folder / BATCH_SCRIPT, batch_script(settings, tasks, name, folder, self._sweep))
        record = JobRecord(
            name=name,
            sweep=str(self._sweep.absolute()),
            subject=subject,
            command=str(command),
            sbatch_options=sbatch_options(
                settings, cluster, tasks, name=name, folder=folder, timeout_s=timeout_s
            ),
            devices=cluster.devices,
            timeout_s=timeout_s,
        )
        write_record(folder, record)
        job = Job(folder, record, settings.file_lag_s)
        self._follow(job, number)
        self._call_sbatch(job)
        return job

    def wait(self) -> None:
        """Pause briefly, and bring the jobs up to date. Raise BadInput if one can never start."""
        time.sleep(min(FILES_POLL_S, self._settings.poll_s))
        for job in self._numbers:
            was_awaited = job.awaits_its_last_state
            job.read_marks()
            if job.awaits_its_last_state and not was_awaited:
                self._poll_soon()
        if time.monotonic() >= self._next_poll_s:
            self._poll()
        for job in self._numbers:
            if job.has_started and not job.has_ended:
                self._tell(job, f"{job} runs")
        now_s = time.monotonic()
        if self._waited and not any(job.has_started for job in self._numbers):
            self._waited(now_s - self._last_wait_s)
        self._last_wait_s = now_s

    def finish(self, job: Job, *, is_given_up: bool = False) -> None:
        """Stop following a job, and cancel it if it has not ended."""
        if not job.has_ended:
            self._to_cancel.append(job)
        self._numbers.pop(job, None)
        self._last_finish_s = time.monotonic()
        self._cancel_those_due()
        if is_given_up:
            job.remember(is_given_up=True)

    def discard(self, job: Job) -> None:
        """Finish a job whose outcome will not be stored, and count its time all the same."""
        self.finish(job, is_given_up=True)
        self._count_as_lost(job)

    def check_command_began(self, job: Job) -> None:
        """Raise BadInput if the job ended before its command began, as any other would too."""
        if reason := job.why_command_never_began():
            self.discard(job)
            raise BadInput(reason)

    def cancel_left_behind(self) -> None:
        """Cancel the earlier driver's jobs that have not been taken over."""
        while self._left_behind:
            self.discard(self._left_behind.pop())

    def close(self) -> None:
        """Cancel every job of the sweep. One that has ended is kept for a resume to collect."""
        cancelled = []
        # Each job is let go only once it is dealt with, since a second Ctrl-C may come between.
        self._numbers |= dict.fromkeys(self._left_behind)
        self._left_behind = []
        for job in list(self._numbers):
            job.read_marks()
            if job.has_started and job.has_ended:
                self._count_as_lost(job)
                self.finish(job)
                continue
            if job.record.id and not job.has_ended:
                cancelled.append(job)
            self.discard(job)
        for attempt in range(CANCEL_ATTEMPTS):
            if self._to_cancel:
                time.sleep(attempt)
                self._poll()
        if done := [str(job) for job in cancelled if job not in self._to_cancel]:
            self._observer.status(f"Cancelled {', '.join(done)}.")
        for job in self._to_cancel:
            name = job.record.name
            self._observer.note(f"Slurm did not cancel {job}. Run: scancel --name={name}")
        self._to_cancel = []

    def _follow(self, job: Job, number: int | None) -> None:
        if not self._numbers:
            self._last_wait_s = time.monotonic()
        self._numbers[job] = number
        self._poll_soon()

    def _call_sbatch(self, job: Job) -> None:
        options, script = job.record.sbatch_options, job.folder / BATCH_SCRIPT
        try:
            job_id = client.submit(options, script, has_other_jobs=self._had_jobs_lately())
            job.remember(id=job_id)
            self._tell(job, f"{job} is submitted")
        except client.NoAnswer as error:
            # The job may be in the queue all the same. The next poll looks for it by its name.
            self._tell(job, f"its job will be submitted again ({error})")

    def _had_jobs_lately(self) -> bool:
        """Return whether Slurm may count one of the sweep's jobs, also one that is ending."""
        is_ending = time.monotonic() < self._last_finish_s + ENDING_S
        return is_ending or any(job.record.id for job in self._numbers)

    def _poll_soon(self) -> None:
        self._poll_interval_s = min(FIRST_POLL_S, self._settings.poll_s)
        self._next_poll_s = time.monotonic() + self._poll_interval_s

    def _poll(self) -> None:
        """Ask squeue about the jobs, and act on what it says. A call that fails changes nothing."""
        self._poll_interval_s = min(2 * self._poll_interval_s, self._settings.poll_s)
        self._next_poll_s = time.monotonic() + self._poll_interval_s
        jobs = [*self._numbers, *self._left_behind, *self._to_cancel]
        if not jobs:
            return
        try:
            listings = client.listings([job.record.name for job in jobs])
        except client.NoAnswer as error:
            self._silences += 1
            if self._silences == SILENCES_WORTH_A_NOTE:
                self._observer.note(f"squeue fails ({error}). The jobs' own files are followed.")
            self._cancel_those_due()
            return
        self._silences = 0
        for job in jobs:
            earlier_reason = job.reason
            job.read_marks()
            job.take_listing(_listing_of(job, listings))
            if job in self._numbers:
                self._act_on(job, earlier_reason)
        self._to_cancel = [job for job in self._to_cancel if job.record.id and not job.has_ended]
        self._cancel_those_due()

    def _act_on(self, job: Job, earlier_reason: str) -> None:
        if job.record.id is None:  # It never reached the queue.
            self._call_sbatch(job)
        elif job.state == "PENDING" and not job.has_started:
            why = "" if job.reason == "None" else f" ({job.reason})"
            self._tell(job, f"{job} waits in the queue{why}")
            if job.reason == earlier_reason:  # Slurm gives some reasons only for a moment.
                _check_can_start(job)

    def _cancel_those_due(self) -> None:
        for job in list(self._to_cancel):
            if job.record.id:
                with suppress(client.NoAnswer):
                    client.cancel(job.record.id, job.record.name)
                    self._to_cancel.remove(job)

    def _count_as_lost(self, job: Job) -> None:
        if job.running_s:
            record_lost_time(self._sweep, job.record.name, job.record.devices * job.running_s)

    def _tell(self, job: Job, news: str) -> None:
        if news != job.news:
            job.news = news
            self._observer.job_changed(self._numbers[job], news)


def _listing_of(job: Job, listings: list[client.Listing]) -> client.Listing | None:
    """Return the job's listing. If it was submitted twice, the one that is known to it counts."""
    named = [listing for listing in listings if listing.name == job.record.name]
    known = [listing for listing in named if listing.id == job.record.id]
    return next(iter(known or named), None)


def _check_can_start(job: Job) -> None:
    if job.reason == VAGUE_REASON and time.monotonic() < job.reason_since_s + SCHEDULER_PASS_S:
        return
    for reasons, suggestion in SUGGESTIONS_BY_REASON.items():
        if re.fullmatch(reasons, job.reason):
            options = job.record.sbatch_options
            asked = options[: options.index(f"--job-name={job.record.name}")]
            raise BadInput(
                f"Slurm's {job} can never start: {job.reason}. It asks for {' '.join(asked)}. "
                f"{suggestion}. The same sweep then goes on, and no recipe counts as tried."
            )
