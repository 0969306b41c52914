"""The `Runner` protocol is all that a sweep knows of whatever runs its trials."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol, Self

from autotune.schema.cluster import Cluster
from autotune.schema.model import Model
from autotune.schema.observer import Observer
from autotune.schema.outcome import Fidelity, Outcome
from autotune.schema.prediction import Prediction
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.run import PruningPoint, Run, Step
from autotune.schema.template import Command
from autotune.search.candidates import Candidate, Candidates

Updates = Iterator[tuple[int, Step | Outcome]]
"""The steps and the outcomes of running trials, each with its trial's number."""


@dataclass(frozen=True, kw_only=True)
class Submission:
    """A submission is one run that a runner is asked for."""

    number: int
    """The number of the trial. A confirmation run has its finalist's."""
    run: Run
    prediction: Prediction
    """What is expected of the run. A proxy takes from it whatever it cannot measure."""
    timeout_s: float
    pruning_point: PruningPoint | None = None
    """Where the run may be cut short. Only a runner that `can_prune` is given one."""
    first_outcome: Outcome | None = None
    """For a confirmation run, the outcome to confirm. Its time must be measured anew."""
    probe: Fidelity | None = None
    """For a memory probe, one of the runner's `probe_fidelities`. Its run may have a smaller global
    batch and fewer steps than the sweep's trials."""


@dataclass(frozen=True, kw_only=True)
class RunnerContext:
    """The context is what a runner is told of its sweep as it starts."""

    folder: Path
    """The sweep's folder, where logs are kept."""
    observer: Observer
    exit_stack: ExitStack
    """It stops whatever the runner starts, once the sweep's results are saved."""
    max_concurrency: int
    """The most trials that the sweep could still have a use for at once."""
    earlier_outcomes: Sequence[Outcome]
    """The outcomes of the trials that the sweep has already stored."""
    limit_timeout: Callable[[float], float]
    """It shortens a timeout, in seconds, to the time that the sweep has left."""
    device_s_left: Callable[[], float] = lambda: math.inf
    """It returns the device-seconds of `search.gpu_hours` that no ended run has spent."""
    waited: Callable[[float], None] = lambda seconds: None
    """It is told of seconds that all runs spent in a queue, which count against no budget."""
    stored_logs: Collection[str] = ()
    """The logs of all the runs that the sweep has stored, confirmation runs included."""


@dataclass(frozen=True, kw_only=True)
class StartupTimes:
    """These are the assumed seconds that a run takes beside its steps."""

    expected_s: float
    expected_on_a_cpu_s: float
    allowed_s: float
    """What the default deadline allows."""

    def expected_on(self, cluster: Cluster) -> float:
        """Return the seconds that are expected on this cluster's devices."""
        return self.expected_on_a_cpu_s if cluster.platform == "cpu" else self.expected_s


class Runner(Protocol):
    """A runner runs trials at one fidelity level. Subclass it to inherit the defaults.

    Making a runner starts nothing, since a finished sweep has nothing to run. The sweep calls
    `start` once, before the first trial. From then on it submits while `has_idle_workers`, and
    reads `updates` to wait for an outcome.
    """

    fidelity: ClassVar[Fidelity]
    """The fidelity level of its outcomes."""
    startup: ClassVar[StartupTimes]
    retries_by_itself: bool = False
    """Whether it repeats work after an infrastructure failure, so that the sweep need not."""
    can_calibrate: ClassVar[bool] = False
    """Whether its devices can time their kernels and links before the sweep."""

    # Before anything is started or written.

    @classmethod
    def for_sweep(cls, request: Request, candidates: Candidates) -> Self:
        """Return a runner that is sized for the devices at hand. Raise BadInput if none can run."""

    @classmethod
    def command_for(cls, request: Request, number: int, recipe: Recipe) -> Command | None:
        """Return the command of that trial for a dry run to show, or None if it has none."""
        return None

    @classmethod
    def steps_before_oom(cls, request: Request) -> int:
        """Return how many steps a borderline trial takes before it runs out of memory."""
        return 1

    def check(self, first_trials: Iterable[Candidate], observer: Observer) -> None:
        """Raise BadInput if the sweep's first trials could not be started."""
        return

    # Running trials.

    def start(self, context: RunnerContext) -> None:
        """Get ready to run trials, so that no trial's time includes the wait for workers."""

    @property
    def has_idle_workers(self) -> bool:
        """Whether the runner can take another submission."""

    @property
    def can_prune(self) -> bool:
        """Whether a run can be cut short, and its steps compare with the sweep's figures."""
        return False

    @property
    def probe_fidelities(self) -> tuple[Fidelity, ...]:
        """The ways in which it can probe a recipe's memory: by a trace, or by a short run."""
        return ()

    def submit(self, submission: Submission) -> None:
        """Begin or queue a run, without waiting for it."""

    def updates(self) -> Updates:
        """Yield what happens to the submitted runs until one ends. If none is left, yield none."""

    def cancel(self) -> None:
        """End the runs that could outlive the driver. The sweep calls this before it saves."""
        return

    def carry_over(self, outcome: Outcome, model: Model, recipe: Recipe) -> Outcome:
        """Return the outcome as it would be in the framework that is being tuned."""
        return outcome

    def side_by_side(self, runs: Sequence[Run], entry: str, timeout_s: float) -> list[Outcome]:
        """Run the quality gate's one-device runs in the trainer `entry`, all within the timeout.

        It is called only if the trainer's capabilities have `runs_quality_gate`.
        """
        raise TypeError(f"{type(self).__name__} cannot run the quality gate")


def wait_for_outcome(updates: Updates, observer: Observer) -> tuple[int, Outcome]:
    """Show each step to the observer, and return the first outcome with its trial's number."""
    for number, update in updates:
        if isinstance(update, Outcome):
            return number, update
        observer.step_finished(number, update)
    raise AssertionError("a trial's updates end with its outcome")
