"""An outcome is what one run gave: its status, its steps and the figures that sum them up."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from autotune.schema.logs import CHECKED_FIGURES
from autotune.schema.readings import Trace
from autotune.schema.reports import Observed
from autotune.schema.run import Event, Failure, Probe, Run, Started, Step
from autotune.schema.technique_passes import model_flops_per_token
from autotune.schema.units import format_bytes, format_seconds

Status = Literal["ok", "oom", "rejected", "pruned", "timeout", "failed"]
Evidence = Literal["predicted", "traced", "projected", "measured"]
"""What a figure rests on."""
Fidelity = Literal["trace", "slice", "full"]
"""The fidelity levels at which a recipe can be run, the cheapest first."""

IQR_IN_DEVIATIONS = 1.349
"""The interquartile range of a normal distribution, in standard deviations."""


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The figures are the speed and the memory use of a run that was timed."""

    step_time_s: float
    """The median time of the timed steps."""
    step_time_spread_s: float | None
    """The interquartile range of their times, or None if only one step was timed."""
    tokens_per_s_per_device: float
    mfu: float
    peak_bytes: int
    time_evidence: Evidence = "measured"
    memory_evidence: Evidence = "measured"
    host_bytes: int = 0
    """What the ranks of one node offload to its host memory."""
    disk_bytes: int = 0
    """What the ranks of one node offload to its disk."""
    batch_share: float = 1.0
    """The tokens that were counted in a step, over the job's. Packing raises it."""

    @property
    def time_per_batch_s(self) -> float:
        """Return the time for the job's own tokens a step, by which runs are compared."""
        return self.step_time_s / self.batch_share

    @property
    def noise(self) -> float:
        """Return the steps' standard deviation as a share of their time, robustly to outliers."""
        return (self.step_time_spread_s or 0) / IQR_IN_DEVIATIONS / self.step_time_s

    @property
    def evidence(self) -> str:
        """Return the time's evidence, and the memory's if it differs, as in "projected/traced"."""
        if self.time_evidence == self.memory_evidence:
            return self.time_evidence
        return f"{self.time_evidence}/{self.memory_evidence}"

    def __str__(self) -> str:
        parts = [
            f"{self.tokens_per_s_per_device:,.0f} tokens/s/device",
            f"step {format_seconds(self.step_time_s)}",
            f"MFU {self.mfu:.1%}",
            f"peak {format_bytes(self.peak_bytes)}",
        ]
        if self.host_bytes:
            parts.append(f"{format_bytes(self.host_bytes)} on the host")
        if self.disk_bytes:
            parts.append(f"{format_bytes(self.disk_bytes)} on disk")
        return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class Launched:
    """This records how the user's own command was run."""

    command: str
    """The command line, quoted for a shell."""
    log: str
    """The path of its log, within the sweep's folder."""
    null_figures: tuple[str, ...] = ()
    """The figures that its last step gave as null, which may or may not stand for NaN."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """An outcome says how a run ended, in the same terms whichever runner ran it."""

    status: Status
    figures: Figures | None = None
    """The figures are there if, and only if, the status is `ok` or `pruned`."""
    steps: tuple[Step, ...] = ()
    device_name: str | None = None
    message: str = ""
    traceback: str = ""
    probes: tuple[Probe, ...] = ()
    of_host: bool = False
    """Whether it was the host's memory or disk that ran out, and not the device's memory."""
    of_machine: bool = False
    """Whether the run met an infrastructure failure, which says nothing of its recipe."""
    trainer: Fidelity = "full"
    """The fidelity level of the run. The user's own command counts as `full`."""
    trace: Trace | None = None
    needed_bytes: int | None = None
    """The memory that the job would need, where a proxy finds that it would run out."""
    needed_evidence: Evidence | None = None
    device_s: float | None = None
    """The run's time summed over its devices, with that of a quality gate that it waited for."""
    launched: Launched | None = None
    rank_logs: str | None = None
    """The folder that holds what the Ray ranks printed, within the sweep's folder."""
    observed: Observed | None = None
    """What the hook saw, if the run was timed from inside the user's command."""

    @property
    def is_full(self) -> bool:
        """Return whether the whole job ran, and not a trace or a slice of it."""
        return self.trainer == "full"

    @property
    def log(self) -> str | None:
        """Return the path of the run's output within the sweep's folder, if any was kept."""
        return self.launched.log if self.launched else self.rank_logs

    @property
    def logged_figures(self) -> set[str]:
        """Return which of the loss and the gradient norm some step gave as a number."""
        return {
            name
            for name in CHECKED_FIGURES
            if any(getattr(step, name) is not None for step in self.steps)
        }

    @property
    def trainer_name(self) -> str:
        """Return the value of `trainer=` that makes such a run."""
        return "command" if self.launched else self.trainer

    @property
    def memory_evidence(self) -> Evidence | None:
        """Return what the peak rests on, or else what the memory that was needed rests on."""
        return self.figures.memory_evidence if self.figures else self.needed_evidence

    @property
    def overflowed(self) -> bool:
        """Return whether a device ran out of memory, or a proxy found that one would."""
        return self.status == "oom" and not self.of_host and self.needed_evidence != "predicted"

    @property
    def settles_memory(self) -> bool:
        """Return whether the run showed its peak memory, or that it does not fit."""
        if self.figures:
            return self.figures.memory_evidence != "predicted"
        return self.overflowed

    @classmethod
    def from_events(
        cls,
        run: Run,
        events: Sequence[Event],
        *,
        pruned: bool = False,
        allow_missing_steps: bool = False,
    ) -> "Outcome":
        """Return the outcome of a trainer's events. The first failure decides the status."""
        started = next((event for event in events if isinstance(event, Started)), None)
        failure = next((event for event in events if isinstance(event, Failure)), None)
        steps = tuple(event for event in events if isinstance(event, Step))
        probes = tuple(event for event in events if isinstance(event, Probe))
        is_complete = pruned or allow_missing_steps or len(steps) == run.steps

        if failure:
            return cls._of_failure(failure, started, steps, probes)
        if is_complete and all(step.warmup for step in steps):
            message = "Every step compiled code, so none was timed. Raise trainer.steps."
            failure = Failure(status="failed", message=message)
            return cls._of_failure(failure, started, steps, probes)
        if started is None or not is_complete:
            message = f"The trainer ended after {len(steps)} steps."
            failure = Failure(status="failed", message=message)
            return cls._of_failure(failure, started, steps, probes)

        message = ""
        if pruned:
            message = f"Clearly slow, so cut short after {steps[-1].number} of {run.steps} steps."
        return cls(
            status="pruned" if pruned else "ok",
            figures=_figures(run, started, steps),
            steps=steps,
            probes=probes,
            device_name=started.device_name,
            message=message,
        )

    @classmethod
    def _of_failure(
        cls,
        failure: Failure,
        started: Started | None,
        steps: tuple[Step, ...],
        probes: tuple[Probe, ...],
    ) -> "Outcome":
        return cls(
            status=failure.status,
            message=failure.message,
            traceback=failure.traceback,
            of_host=failure.of_host,
            of_machine=failure.of_machine,
            steps=steps,
            probes=probes,
            device_name=started.device_name if started else None,
        )


def spread_of(times_s: Sequence[float]) -> float | None:
    """Return the interquartile range of the times, or None if there are fewer than two."""
    if len(times_s) < 2:
        return None
    lower_s, _, upper_s = statistics.quantiles(times_s, method="inclusive")
    return upper_s - lower_s


def _figures(run: Run, started: Started, steps: Sequence[Step]) -> Figures:
    times_s = [step.time_s for step in steps if not step.warmup]
    step_time_s = statistics.median(times_s)
    speed = run.problem.tokens_per_s_per_device(step_time_s)
    ranks_on_a_node = run.problem.cluster.devices_on_a_node
    return Figures(
        step_time_s=step_time_s,
        step_time_spread_s=spread_of(times_s),
        tokens_per_s_per_device=speed,
        mfu=speed * model_flops_per_token(run.problem, run.recipe) / started.peak_flops_per_s,
        peak_bytes=max(step.peak_bytes for step in steps),
        host_bytes=steps[-1].host_bytes * ranks_on_a_node,
        disk_bytes=steps[-1].disk_bytes * ranks_on_a_node,
    )
