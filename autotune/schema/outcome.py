"""What a trial was expected to give, and what it gave."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from autotune.schema.gate import GateResult
from autotune.schema.logs import CHECKED_FIGURES
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.quantised import kept_in_bf16
from autotune.schema.readings import Trace
from autotune.schema.recipe import Recipe
from autotune.schema.run import Event, Failure, Probe, Run, Started, Step
from autotune.schema.units import GIB, format_bytes, format_seconds

Status = Literal["ok", "oom", "rejected", "pruned", "timeout", "failed"]
Evidence = Literal["predicted", "traced", "projected", "measured"]
Fidelity = Literal["trace", "slice", "full"]  # the cheapest first

SPREAD_IN_DEVIATIONS = 1.349  # the interquartile range of a normal distribution


@dataclass(frozen=True, kw_only=True)
class Prediction:
    step_time_s: float
    tokens_per_s_per_device: float
    peak_bytes: int
    fit_probability: float


@dataclass(frozen=True, kw_only=True)
class Figures:
    step_time_s: float  # the median
    step_time_spread_s: float | None  # the interquartile range; one timed step has none
    tokens_per_s_per_device: float
    mfu: float
    peak_bytes: int
    time_evidence: Evidence = "measured"
    memory_evidence: Evidence = "measured"
    host_bytes: int = 0  # that a node's ranks offload
    disk_bytes: int = 0

    @property
    def noise(self) -> float:
        """The steps' standard deviation as a share of their time, by a measure that a stray step does not move."""
        return (self.step_time_spread_s or 0) / SPREAD_IN_DEVIATIONS / self.step_time_s

    @property
    def evidence(self) -> str:
        """Of the time, and then of the memory if that is another."""
        return "/".join(dict.fromkeys([self.time_evidence, self.memory_evidence]))

    def __str__(self) -> str:
        return (
            f"{self.tokens_per_s_per_device:,.0f} tokens/s/device, step {format_seconds(self.step_time_s)}, "
            f"MFU {self.mfu:.1%}, peak {format_bytes(self.peak_bytes)}"
            + f", {format_bytes(self.host_bytes)} on the host" * bool(self.host_bytes)
            + f", {format_bytes(self.disk_bytes)} on disk" * bool(self.disk_bytes)
        )


@dataclass(frozen=True, kw_only=True)
class Launched:
    """A run of the user's own command."""

    command: str  # quoted for a shell
    log: str  # its path within the sweep's folder
    null_figures: tuple[
        str, ...
    ] = ()  # that its last step gave as null, which may or may not stand for NaN


@dataclass(frozen=True, kw_only=True)
class Outcome:
    status: Status
    figures: Figures | None = None  # there if, and only if, the status is ok or pruned
    steps: tuple[Step, ...] = ()
    device_name: str | None = None
    message: str = ""
    traceback: str = ""
    probes: tuple[Probe, ...] = ()
    of_host: bool = False  # as in Failure
    of_machine: bool = False
    trainer: Fidelity = "full"
    trace: Trace | None = None
    needed_bytes: int | None = None  # where a proxy finds that the job would run out of memory
    needed_evidence: Evidence | None = None
    device_s: float | None = (
        None  # summed over the devices, with that of a quality gate which it had to wait for
    )
    launched: Launched | None = None
    rank_logs: str | None = None  # the folder of what the Ray ranks printed, within the sweep's

    @property
    def log(self) -> str | None:
        """Where its output is, within the sweep's folder."""
        return self.launched.log if self.launched else self.rank_logs

    @property
    def logged_figures(self) -> set[str]:
        """Which of the loss and the gradient norm its steps gave as numbers."""
        return {
            name
            for step in self.steps
            for name in CHECKED_FIGURES
            if getattr(step, name) is not None
        }

    @property
    def trainer_name(self) -> str:
        """As in `trainer=`. The user's command stands on the same rung as a full trial."""
        return "command" if self.launched else self.trainer

    @property
    def memory_evidence(self) -> Evidence | None:
        return self.figures.memory_evidence if self.figures else self.needed_evidence

    @classmethod
    def from_events(
        cls, run: Run, events: Sequence[Event], *, pruned: bool = False, enough: bool = False
    ) -> "Outcome":
        """Sum up a trainer's events. The first failure decides the status. With `enough`, steps may be missing."""
        started = next((event for event in events if isinstance(event, Started)), None)
        failure = next((event for event in events if isinstance(event, Failure)), None)
        steps = tuple(event for event in events if isinstance(event, Step))
        probes = tuple(event for event in events if isinstance(event, Probe))
        complete = pruned or enough or len(steps) == run.steps
        if failure is None and complete and all(step.warmup for step in steps):
            failure = Failure(
                status="failed",
                message="Every step compiled code, so none was timed. Raise trainer.steps.",
            )
        if failure is None and started is not None and complete:
            return cls(
                status="pruned" if pruned else "ok",
                figures=_figures(run, started, steps),
                steps=steps,
                probes=probes,
                device_name=started.device_name,
                message=f"Clearly slow, so cut short after {steps[-1].number} of {run.steps} steps."
                * pruned,
            )
        failure = failure or Failure(
            status="failed", message=f"The trainer ended after {len(steps)} steps."
        )
        return cls(
            **asdict(failure),
            steps=steps,
            probes=probes,
            device_name=started.device_name if started else None,
        )


def spread_of(times_s: Sequence[float]) -> float | None:
    if len(times_s) < 2:
        return None
    lower_s, _, upper_s = statistics.quantiles(times_s, method="inclusive")
    return upper_s - lower_s


def _figures(run: Run, started: Started, steps: Sequence[Step]) -> Figures:
    times_s = [step.time_s for step in steps if not step.warmup]
    step_time_s = statistics.median(times_s)
    speed = run.problem.tokens_per_s_per_device(step_time_s)
    return Figures(
        step_time_s=step_time_s,
        step_time_spread_s=spread_of(times_s),
        tokens_per_s_per_device=speed,
        mfu=speed * run.problem.flops_per_token / started.peak_flops_per_s,
        peak_bytes=max(step.peak_bytes for step in steps),
        host_bytes=steps[-1].host_bytes * run.problem.cluster.devices_on_a_node,
        disk_bytes=steps[-1].disk_bytes * run.problem.cluster.devices_on_a_node,
    )


@dataclass(frozen=True, kw_only=True)
class Trial:
    number: int
    model: Model
    recipe: Recipe
    prediction: Prediction  # from the prior and all that was measured before it
    outcome: Outcome
    started_at_s: float  # Unix time
    finished_at_s: float
    gate: GateResult | None = None  # of its lossy choices
    timeout_s: float | None = None  # trainer.timeout_s, as it was when the trial ran

    @property
    def subject(self) -> tuple[Model, Recipe, Fidelity]:
        """What it ran. A later trial of the same subject is a retry."""
        return self.model, self.recipe, self.outcome.trainer


def latest_attempts(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials without those that a retry has replaced."""
    latest = {
        trial.subject: trial.number for trial in sorted(trials, key=lambda trial: trial.number)
    }
    return [trial for trial in trials if latest[trial.subject] == trial.number]


def current_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Without the proxies of recipes that have since had a full trial."""
    in_full = {(trial.model, trial.recipe) for trial in trials if trial.outcome.trainer == "full"}
    return [
        each
        for each in trials
        if each.outcome.trainer == "full" or (each.model, each.recipe) not in in_full
    ]


def with_the_same_peak_flops(
    outcome: Outcome,
    problem: Problem,
    recipe: Recipe,
    earlier: Sequence[Trial],
    problem_of: Callable[[Model], Problem] | None = None,
) -> Outcome:
    """Each new worker measures the device's peak again. A sweep keeps to the first, so that its MFUs compare."""
    for trial in earlier:
        alike = problem.multiplies_in(trial.recipe) == problem.multiplies_in(recipe)
        if (first := trial.outcome.figures) and outcome.figures and alike:
            its = problem_of(trial.model) if problem_of else replace(problem, model=trial.model)
            work = problem.flops_per_step / its.flops_per_step
            mfu = first.mfu * work * first.step_time_s / outcome.figures.step_time_s
            return replace(outcome, figures=replace(outcome.figures, mfu=mfu))
    return outcome


def entry_json(problem: Problem, recipe: Recipe, outcome: Outcome) -> dict[str, Any]:
    """The public `entry` document. A trial that was neither ok nor pruned has null for its figures."""
    figures = outcome.figures
    return {
        "recipe": recipe.to_json(),
        "dp": problem.dp(recipe),
        "accumulation_steps": problem.accumulation_steps(recipe),
        **problem.routing_json,
        "status": outcome.status,
        "message": outcome.message,
        "tokens_per_s_per_device": figures and figures.tokens_per_s_per_device,
        "step_time_s": figures and figures.step_time_s,
        "step_time_spread_s": figures and figures.step_time_spread_s,
        "mfu": figures and figures.mfu,
        "cost_per_billion_tokens": figures
        and problem.cluster.cost_per_billion_tokens(figures.tokens_per_s_per_device),
        "peak_gib": figures and figures.peak_bytes / GIB,
        "host_gib_per_node": figures and figures.host_bytes / GIB,
        "disk_gib_per_node": figures and figures.disk_bytes / GIB,
        "time_evidence": figures and figures.time_evidence,
        "memory_evidence": outcome.memory_evidence,
        "trainer": outcome.trainer_name,
        **({"command": outcome.launched.command} if outcome.launched else {}),
        **({"log": outcome.log} if outcome.log else {}),
        "device_s": outcome.device_s,
        "needed_gib": outcome.needed_bytes and outcome.needed_bytes / GIB,
        "trace": outcome.trace and outcome.trace.to_json(),
        "emulated": problem.emulates(recipe),
        "kept_in_bf16": kept_in_bf16(problem, recipe),
        "device_name": outcome.device_name,
    }


def run_json(run: Run, outcome: Outcome) -> dict[str, Any]:
    """What training one recipe prints with --json: its entry, and every step."""
    return {
        **entry_json(run.problem, run.recipe, outcome),
        "steps": [asdict(step) for step in outcome.steps],
    }
