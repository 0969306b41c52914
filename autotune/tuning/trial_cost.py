"""What a sweep's trials cost: as assumed until some have finished, and then as those took.

It follows from the stored trials alone, so a resumed sweep decides as an unbroken one does.
"""

import statistics
from collections.abc import Sequence

from autotune.frameworks.launch import steps_of
from autotune.schema.request import Request
from autotune.schema.trial import Trial
from autotune.search.cost import TrialCost
from autotune.tuning.runners.selection import requested_runner


def trial_cost(request: Request, trials: Sequence[Trial] = ()) -> TrialCost:
    """Return the cost of a new recipe's first trial, in seconds of the whole cluster."""
    problem, runner = request.problem, requested_runner(request)
    # The trials show whether `trainer=auto` chose slices, without a Ray cluster being joined.
    is_full = runner.fidelity == "full" and all(trial.outcome.is_full for trial in trials)
    startup_s = measured_startup_s(request, trials) if is_full else measured_proxy_s(trials)
    if startup_s is None:
        startup_s = runner.startup.expected_on(problem.cluster)
    if is_full:
        steps, oom_steps = request.trainer.steps, runner.steps_before_oom(request)
    else:
        # A proxy takes none of the job's steps, and only one of its devices.
        steps, oom_steps = 0, 0
        startup_s /= problem.cluster.devices
    return TrialCost(
        startup_s=startup_s,
        steps=steps,
        oom_steps=oom_steps,
        tokens_per_step_per_device=problem.job.tokens_per_step / problem.cluster.devices,
        job_steps=steps_of(problem),
    )


def measured_startup_s(request: Request, trials: Sequence[Trial]) -> float | None:
    """Return what a full trial takes beside its steps, or None if none has been timed.

    That is the time to start its processes and to build its model, and what warm-up adds.
    """
    startups_s = []
    for trial in trials:
        if trial.outcome.figures and trial.outcome.is_full:
            steps_s = _steps_taken(trial) * trial.outcome.figures.step_time_s
            startups_s.append(max(0, _run_s(request, trial) - steps_s))
    return statistics.median_low(startups_s) if startups_s else None


def measured_proxy_s(trials: Sequence[Trial]) -> float | None:
    """Return the time that a trace or a slice takes, or None if none has finished."""
    times_s = [
        wall_s(trial) for trial in trials if trial.outcome.figures and not trial.outcome.is_full
    ]
    return statistics.median(times_s) if times_s else None


def wall_s(trial: Trial) -> float:
    """Return the time from the trial's start to its end."""
    return trial.finished_at_s - trial.started_at_s


def _run_s(request: Request, trial: Trial) -> float:
    """Return the time of a trial's run. A command's first run is over before its trial begins.

    A job's wait in a queue is no part of its run either.
    """
    outcome = trial.outcome
    if (outcome.launched or request.launcher.is_queued) and outcome.device_s:
        return outcome.device_s / request.problem.cluster.devices
    return wall_s(trial)


def _steps_taken(trial: Trial) -> int:
    """Return the number of the trial's last step. A log need not show every step."""
    return max((step.number for step in trial.outcome.steps), default=0)
