"""The trainer contract: a trainer is called with a run and a rank, and yields events.

Users write trainers against this module, so its public names and fields must stay as they are.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, TypeVar

from autotune.schema.calibration import Calibration
from autotune.schema.cluster import Cluster, HostTier
from autotune.schema.errors import BadInput
from autotune.schema.framework import Framework
from autotune.schema.job import Job
from autotune.schema.kept import KeptSettings
from autotune.schema.lengths import Lengths
from autotune.schema.model import Model
from autotune.schema.plugin import NAMING_FLAG, Plugin
from autotune.schema.problem import Problem
from autotune.schema.readings import Slice, Trace
from autotune.schema.recipe import Recipe
from autotune.schema.text import read_training_text
from autotune.schema.units import format_seconds

RUN_FILE_FORMAT = 1


def check_entry(section: str, entry: str, key: str = "entry") -> None:
    """Raise `BadInput` if the setting `section.key` is not a dotted name."""
    if "." not in entry or not all(part.isidentifier() for part in entry.split(".")):
        raise BadInput(
            f"{section}.{key}={entry} must be a dotted name, such as my_package.my_module.run."
        )


def check_steps(steps: int, warmup_steps: int) -> None:
    """Raise `BadInput` if there are too few warm-up steps, or no step to time after them."""
    if warmup_steps < 2:
        raise BadInput(
            f"trainer.warmup_steps={warmup_steps} must be at least 2: "
            "memory is read during warm-up, "
            "and the optimizer's state is there only from the second step."
        )
    if steps <= warmup_steps:
        raise BadInput(
            f"trainer.steps={steps} leaves no step to time after "
            f"trainer.warmup_steps={warmup_steps}. Use at least {warmup_steps + 1}."
        )


@dataclass(frozen=True, kw_only=True)
class Run:
    """A run trains one recipe for a number of steps."""

    problem: Problem
    recipe: Recipe
    steps: int
    """The number of optimizer steps, warm-up included."""
    warmup_steps: int
    text: str = field(repr=False)
    """The text to train on."""
    kept: KeptSettings | None = None
    """The baseline's settings that no recipe field holds. Only an export reads them."""

    def __post_init__(self) -> None:
        check_steps(self.steps, self.warmup_steps)

    def to_json(self) -> dict[str, Any]:
        """Return the run file for torchrun's ranks. It names the text and does not hold it."""
        document = {
            "format": RUN_FILE_FORMAT,
            # The fields of Model, Job, Lengths, Cluster and HostTier are this file's released keys.
            "model": asdict(self.problem.model),
            "job": self.problem.job.to_json(),
            "cluster": self.problem.cluster.to_json(),
            "recipe": self.recipe.to_json(),
            "emulate": self.problem.emulate,
            "expandable_segments": self.problem.framework.expandable_segments,
            "steps": self.steps,
            "warmup_steps": self.warmup_steps,
        }
        if self.problem.trials_in_transformers:  # Only that trainer reads a profile.
            document["transformers_profile"] = asdict(self.problem.framework)
        if self.recipe.technique is not None:
            document["plugin"] = self.problem.plugin(self.recipe.technique).to_json()
        return document

    @property
    def naming_words(self) -> list[str]:
        """The arguments that let `python -m autotune.trainers` run the run file's plug-in."""
        return [] if self.recipe.technique is None else [NAMING_FLAG, self.recipe.technique]

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Run":
        """Return the run that a run file describes, with its text read from `job.data`."""
        if document["format"] != RUN_FILE_FORMAT:
            raise BadInput(
                f"The run file has format {document['format']}; "
                f"this release reads {RUN_FILE_FORMAT}."
            )
        problem = Problem(
            cluster=_cluster_from_json(**document["cluster"]),
            job=_job_from_json(**document["job"]),
            model=Model(**document["model"]),
            framework=Framework(expandable_segments=document.get("expandable_segments", False)),
            emulate=document.get("emulate", False),
            plugins=(Plugin(**document["plugin"]),) if "plugin" in document else (),
        )
        if profile := document.get("transformers_profile"):
            # JSON has lists in place of tuples.
            names = {key: tuple(profile.get(key, ())) for key in ("aliases", "command_keys")}
            framework = Framework(**profile | names)
            problem = replace(problem, framework=framework, trials_in_transformers=True)
        return cls(
            problem=problem,
            recipe=Recipe(**document["recipe"]),
            steps=document["steps"],
            warmup_steps=document["warmup_steps"],
            text=read_training_text(problem.job.data),
        )


def _cluster_from_json(
    formats: Any, host_tiers: Any = (), driver_names: Any = (), pools: Any = (), **others: Any
) -> Cluster:
    tiers = tuple(HostTier(**tier) for tier in host_tiers)
    return Cluster(
        formats=tuple(formats),
        host_tiers=tiers,
        driver_names=tuple(driver_names),
        pools=tuple(_cluster_from_json(**pool) for pool in pools),
        **others,
    )


def _job_from_json(
    lora_targets: Any = (), lengths: Any = None, stated: Any = (), **others: Any
) -> Job:
    if lengths:
        lengths = Lengths(max=lengths["max"], strata=tuple(lengths["strata"]))
    return Job(lora_targets=tuple(lora_targets), lengths=lengths, stated=tuple(stated), **others)


@dataclass(frozen=True, kw_only=True)
class FileRendezvous:
    """Ranks on one node meet in a file, which opens no port."""

    path: str


@dataclass(frozen=True, kw_only=True)
class SocketRendezvous:
    """Ranks on several nodes meet at a socket that rank 0 has already bound."""

    host: str
    port: int
    listen_fd: int
    """The socket's file descriptor, which is valid only in rank 0's process."""


Rendezvous = FileRendezvous | SocketRendezvous


@dataclass(frozen=True, kw_only=True)
class Rank:
    """A rank is one process's place in a run. Consecutive ranks share a node."""

    index: int
    device_index: int = 0
    """The rank's GPU, counted among those that its process sees."""
    rendezvous: Rendezvous | None = None
    """Where the ranks meet. With None, torchrun's environment variables say where."""


@dataclass(frozen=True, kw_only=True)
class Started:
    """A trainer yields this once it has its device, before any step."""

    device_name: str
    peak_flops_per_s: float
    """The device's peak, of which MFU is a share."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """A step is one optimizer step of the whole job. Every rank reports the same figures."""

    number: int
    """The step's number, counted from 1."""
    loss: float | None
    """The loss, or None if the user's log lacks it."""
    grad_norm: float | None
    """The gradient norm before clipping, or None if the user's log lacks it."""
    time_s: float
    """The time of the slowest rank."""
    warmup: bool
    """Whether the step is left out of the timing."""
    peak_bytes: int
    """The highest peak memory of any rank so far."""
    host_bytes: int = 0
    """The most that any rank has offloaded to its host so far."""
    disk_bytes: int = 0
    """The most that any rank has offloaded to disk so far."""

    def __str__(self) -> str:
        time = "warm-up" if self.warmup else format_seconds(self.time_s)
        loss = "" if self.loss is None else f"  loss {self.loss:7.4f}"
        grad_norm = "" if self.grad_norm is None else f"  grad norm {self.grad_norm:7.3f}"
        return f"step {self.number:>4}{loss}{grad_norm}  {time:>9}"


@dataclass(frozen=True, kw_only=True)
class Probe:
    """The quality gate compares a lossy gradient with fp32's, at the same weights and batch."""

    step: int
    angle_degrees: float
    noise_to_signal: float
    """The squared norm of the gradients' difference, over that of fp32's gradient."""
    clipped_share: float
    """The share of the cast values that were beyond the format's largest."""


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A failure ends a run, and says why."""

    status: Literal["oom", "rejected", "timeout", "failed"]
    message: str
    traceback: str = ""
    of_host: bool = False
    """Whether it was the host's memory or disk that ran out, which says nothing of the device's."""
    of_machine: bool = False
    """Whether it is an infrastructure failure, such as a lost rank, a hang or a broken link, which
    another run of the recipe may not meet."""


@dataclass(frozen=True)
class PruningPoint:
    """The ranks pause after this step, while the steps so far decide whether the run is pruned."""

    step: int
    should_stop: Callable[[Sequence[Step]], bool]


FinalEvent = Trace | Slice | Calibration
"""A trainer that reports no steps ends with one of these, as its only result."""
Event = Started | Step | Probe | Failure | FinalEvent
Trainer = Callable[[Run, Rank], Iterator[Event]]
"""A trainer is a generator function, which is called on every rank."""
Kind = TypeVar("Kind")
"""One of the types of event."""


@dataclass(frozen=True, kw_only=True)
class RunReport:
    """A report holds a run's events. Of several failures, the likeliest root cause comes first."""

    events: tuple[Event, ...]
    device_s: float
    """The time for which the run held its devices, summed over them."""

    def first(self, kind: type[Kind]) -> Kind | None:
        """Return the first event of this type, or None if there is none."""
        return next((event for event in self.events if isinstance(event, kind)), None)

    @property
    def failure(self) -> Failure:
        """Return why the run has no result. Ask only of a run that lacks its final event."""
        return self.first(Failure) or Failure(
            status="failed", message="The trainer ended without a result."
        )


# These aliases are part of the released interface.
Checkpoint = PruningPoint
Reading = FinalEvent
Report = RunReport
