"""Estimate the GPU-hours that a sweep is about to spend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.schema.request import Request
from autotune.schema.trial import Trial
from autotune.schema.units import rounded
from autotune.search.candidates import Candidate
from autotune.tuning.runners.deadlines import deadline_s
from autotune.tuning.runners.protocol import StartupTimes
from autotune.tuning.runners.proxies.runner import SliceRunner
from autotune.tuning.runners.selection import requested_runner
from autotune.tuning.trial_cost import trial_cost


@dataclass(frozen=True)
class Spending:
    """These are the GPU-hours of runs that are still to come."""

    expected: float
    most: float
    """What they take if each reaches its deadline. Retries come on top, but not past a budget."""

    def __add__(self, other: "Spending") -> "Spending":
        return Spending(self.expected + other.expected, self.most + other.most)

    def within(self, gpu_hours: float | None) -> "Spending":
        """Return the figures as a budget limits them."""
        limit = math.inf if gpu_hours is None else max(0, gpu_hours)
        return Spending(min(self.expected, limit), min(self.most, limit))

    def describe(self, request: Request) -> str:
        """Return the figures in words, with what limits them."""
        budget = request.search.gpu_hours
        if budget:
            limit = f"within search.gpu_hours={budget:g}"
        else:
            limit = "if every run reaches its deadline. search.gpu_hours= sets a budget"
        return f"about {rounded(self.expected)} predicted, and at most {rounded(self.most)} {limit}"


def is_stated(request: Request) -> bool:
    """Return whether the user is told of GPU-hours: on GPUs, or with a budget in them."""
    on_gpus = request.problem.cluster.platform != "cpu"
    return request.trainer.capabilities.times_steps and bool(on_gpus or request.search.gpu_hours)


def full_runs_s(
    request: Request, first: Sequence[Candidate], runs: int, stored: Sequence[Trial] = ()
) -> float:
    """Return the seconds of so many full runs, of which the later ones go as the last `first`."""
    cost = trial_cost(request, [trial for trial in stored if trial.outcome.is_full])
    speeds = [candidate.prediction.tokens_per_s_per_device for candidate in first[:runs]]
    runs_s = [float(cost.finished_s(speed)) for speed in speeds]
    return sum(runs_s) + (runs - len(runs_s)) * runs_s[-1] if runs_s else 0


def on_full_runs(
    request: Request, first: Sequence[Candidate], runs: int, stored: Sequence[Trial] = ()
) -> Spending:
    """Return the GPU-hours of so many runs of the whole job."""
    longest_s = _longest_deadline_s(request, requested_runner(request).startup, first)
    devices = request.problem.cluster.devices
    expected_s = min(full_runs_s(request, first, runs, stored), runs * longest_s)
    return Spending(devices * expected_s / 3600, devices * runs * longest_s / 3600)


def on_slices(request: Request, first: Sequence[Candidate], runs: int) -> Spending:
    """Return the GPU-hours of so many slices, each on one device."""
    startup = SliceRunner.startup
    longest_s = _longest_deadline_s(request, startup, first)
    expected_s = min(startup.expected_on(request.problem.cluster), longest_s)
    return Spending(runs * expected_s / 3600, runs * longest_s / 3600)


def _longest_deadline_s(
    request: Request, startup: StartupTimes, first: Sequence[Candidate]
) -> float:
    longest_s = max(
        deadline_s(request.trainer, startup, trial.recipe, trial.prediction.step_time_s)
        for trial in first
    )
    return min(longest_s, request.launcher.time_limit_s or math.inf)
