"""Call sbatch, squeue and scancel. Nothing here needs Slurm's accounting."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.schema.errors import BadInput

PROGRAMS = ("sbatch", "squeue", "scancel")
CALL_TIMEOUT_S = 120
# After one of these errors, the same submission may succeed, or may have succeeded already.
PASSING_ERROR = re.compile(
    r"Socket timed out|Unable to contact slurm controller|Zero Bytes|temporarily unavailable"
    r"|Connection re(?:fused|set)|Communication .*failure|standby mode|Unexpected message"
)
TOO_MANY_JOBS = re.compile(r"(?:Max|Grp)SubmitJob")
# These would hide our jobs from squeue and scancel, or change what sbatch returns.
UNWANTED_VARIABLES = ("SQUEUE_", "SCANCEL_", "SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_ERROR")
SITE_VARIABLES = ("SLURM_CONF", "SLURM_JWT")


class NoAnswer(Exception):
    """Slurm did not do what was asked, and may if it is asked again."""


@dataclass(frozen=True, kw_only=True)
class Listing:
    """This is what squeue says of one job."""

    name: str
    id: str
    state: str
    used_s: float
    reason: str


def check_installed() -> None:
    """Raise BadInput unless Slurm's programs are on this machine, and reach the same cluster."""
    for program in PROGRAMS:
        if not shutil.which(program):
            raise BadInput(
                f"launcher=slurm needs {program}, which is not a program here. Run the sweep on a "
                "login node, or use `autotune ask` and `tell` to carry each trial there."
            )
    if cluster := os.environ.get("SBATCH_CLUSTERS"):
        raise BadInput(
            f"SBATCH_CLUSTERS={cluster} sends jobs to where squeue and scancel do not look. Unset "
            "it, and run the sweep on a login node of that cluster."
        )


def submit(options: Sequence[str], script: Path, *, has_other_jobs: bool) -> str:
    """Submit a job, and return its id. Raise BadInput if Slurm refuses it for good.

    A limit on submitted jobs is worth a wait only if the sweep `has_other_jobs`, which will end.
    """
    done = _call(["sbatch", *options, "--parsable", str(script)])
    # A site's wrapper may print more, and the id may be followed by ;CLUSTER.
    ids = re.findall(r"^(\d+)(?:;.*)?$", done.stdout, re.MULTILINE)
    if done.returncode == 0 and ids:
        return str(ids[-1])
    error = _error_of(done)
    is_full_for_now = has_other_jobs and TOO_MANY_JOBS.search(error)
    if done.returncode <= 0 or PASSING_ERROR.search(error) or is_full_for_now:
        raise NoAnswer(error)
    raise BadInput(
        f"Slurm refused the job: {error}. It was asked for with {' '.join(options)}. "
        "Change the launcher.* settings or cluster.devices, and the same sweep goes on."
    )


def listings(names: Collection[str]) -> list[Listing]:
    """Return the user's jobs of these names. Slurm forgets a job some minutes after its end."""
    only_ours = [f"--user={os.getuid()}", f"--name={','.join(names)}"]
    layout = ["--noheader", "--format=%j|%i|%T|%M|%r"]
    done = _call(["squeue", "--all", "--states=all", *only_ours, *layout])
    if done.returncode:
        raise NoAnswer(_error_of(done))
    rows = [line.strip().split("|", 4) for line in done.stdout.splitlines() if line.count("|") >= 4]
    return [
        Listing(name=name, id=job_id, state=state, used_s=_seconds(used), reason=reason)
        for name, job_id, state, used, reason in rows
        if name in names
    ]


def cancel(job_id: str, name: str) -> None:
    """Cancel a job by its id. The name must match too, since Slurm uses old ids again."""
    done = _call(["scancel", f"--name={name}", job_id])
    if done.returncode and not re.search(r"Invalid job id|already complet", done.stderr):
        raise NoAnswer(_error_of(done))


def _call(words: Sequence[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=_environment(),
            timeout=CALL_TIMEOUT_S,
            start_new_session=True,  # Ctrl-C is for the driver to handle.
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswer(f"{words[0]} gave no answer ({type(error).__name__})") from error


def _environment() -> dict[str, str]:
    """Return the user's variables, without those of an allocation that the driver runs in."""
    unwanted: tuple[str, ...] = UNWANTED_VARIABLES
    if "SLURM_JOB_ID" in os.environ:
        unwanted += ("SLURM_", "SRUN_")
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(SITE_VARIABLES) or not name.startswith(unwanted)
    }


def _error_of(done: subprocess.CompletedProcess[str]) -> str:
    lines = [re.sub(r"^\w+: (?:error: )?", "", line) for line in done.stderr.splitlines()]
    return "; ".join(filter(None, lines)).rstrip(".") or f"exit status {done.returncode}"


def _seconds(duration: str) -> float:
    """Return the seconds in [DAYS-][HOURS:]MINUTES:SECONDS, or 0 for a word such as INVALID."""
    parts = [int(part) for part in reversed(re.findall(r"\d+", duration))]
    return sum(part * unit_s for part, unit_s in zip(parts, (1, 60, 3600, 86400), strict=False))
