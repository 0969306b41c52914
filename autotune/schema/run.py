"""The contract between a trainer and whoever starts it: a run and a rank in, a stream of events out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeVar

from autotune.schema.calibration import Calibration
from autotune.schema.cluster import Cluster, HostTier
from autotune.schema.errors import BadInput
from autotune.schema.job import Job
from autotune.schema.lengths import Lengths
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.readings import Slice, Trace
from autotune.schema.recipe import Recipe
from autotune.schema.text import read_training_text
from autotune.schema.units import format_seconds

RUN_FILE_FORMAT = 1


def check_entry(section: str, entry: str, key: str = "entry") -> None:
    if "." not in entry or not all(part.isidentifier() for part in entry.split(".")):
        raise BadInput(
            f"{section}.{key}={entry} must be a dotted name, such as my_package.my_module.run."
        )


def check_steps(steps: int, warmup_steps: int) -> None:
    if warmup_steps < 2:
        raise BadInput(
            f"trainer.warmup_steps={warmup_steps} must be at least 2: memory is read during warm-up, "
            "and the optimizer's state is there only from the second step."
        )
    if steps <= warmup_steps:
        raise BadInput(
            f"trainer.steps={steps} leaves no step to time after trainer.warmup_steps={warmup_steps}. "
            f"Use at least {warmup_steps + 1}."
        )


@dataclass(frozen=True, kw_only=True)
class Run:
    """One recipe to train for some steps."""

    problem: Problem
    recipe: Recipe
    steps: int  # warm-up included
    warmup_steps: int
    text: str = field(repr=False)

    def __post_init__(self) -> None:
        check_steps(self.steps, self.warmup_steps)

    def to_json(self) -> dict[str, Any]:
        """The run file that torchrun's ranks read. It names the text and does not hold it."""
        return {
            "format": RUN_FILE_FORMAT,
            **{
                section: asdict(getattr(self.problem, section))
                for section in ("model", "job", "cluster")
            },
            "recipe": self.recipe.to_json(),
            "emulate": self.problem.emulate,
            "steps": self.steps,
            "warmup_steps": self.warmup_steps,
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Run":
        if document["format"] != RUN_FILE_FORMAT:
            raise BadInput(
                f"The run file has format {document['format']}; this release reads {RUN_FILE_FORMAT}."
            )
        cluster, job = _cluster(**document["cluster"]), _job(**document["job"])
        emulate = document.get("emulate", False)
        return cls(
            problem=Problem(
                model=Model(**document["model"]), job=job, cluster=cluster, emulate=emulate
            ),
            recipe=Recipe(**document["recipe"]),
            steps=document["steps"],
            warmup_steps=document["warmup_steps"],
            text=read_training_text(job.data),
        )


def _cluster(formats: Any, host_tiers: Any = (), **others: Any) -> Cluster:
    return Cluster(
        formats=tuple(formats), host_tiers=tuple(HostTier(**tier) for tier in host_tiers), **others
    )


def _job(lora_targets: Any = (), lengths: Any = None, **others: Any) -> Job:
    lengths = lengths and Lengths(max=lengths["max"], strata=tuple(lengths["strata"]))
    return Job(lora_targets=tuple(lora_targets), lengths=lengths, **others)


@dataclass(frozen=True, kw_only=True)
class FileRendezvous:
    """Ranks on one node meet in a file, which opens no port."""

    path: str


@dataclass(frozen=True, kw_only=True)
class SocketRendezvous:
    """Ranks on several nodes meet at a socket that rank 0 has already bound."""

    host: str
    port: int
    listen_fd: int  # meaningful in rank 0's process only


Rendezvous = FileRendezvous | SocketRendezvous


@dataclass(frozen=True, kw_only=True)
class Rank:
    """One process's place in a run. Consecutive ranks share a node."""

    index: int
    device_index: int = 0  # among the GPUs that this process sees
    rendezvous: Rendezvous | None = None  # None reads torchrun's environment


@dataclass(frozen=True, kw_only=True)
class Started:
    device_name: str
    peak_flops_per_s: float  # what MFU is a share of


@dataclass(frozen=True, kw_only=True)
class Step:
    """One optimizer step of the whole job. Every rank reports the same figures."""

    number: int  # from 1
    loss: float | None  # the user's log may lack it, as it may the next
    grad_norm: float | None  # before clipping
    time_s: float  # of the slowest rank
    warmup: bool
    peak_bytes: int  # so far, on the fullest rank
    host_bytes: int = 0  # the most that a rank has offloaded so far
    disk_bytes: int = 0

    def __str__(self) -> str:
        time = "warm-up" if self.warmup else format_seconds(self.time_s)
        loss = "" if self.loss is None else f"  loss {self.loss:7.4f}"
        grad_norm = "" if self.grad_norm is None else f"  grad norm {self.grad_norm:7.3f}"
        return f"step {self.number:>4}{loss}{grad_norm}  {time:>9}"


@dataclass(frozen=True, kw_only=True)
class Probe:
    """In a run of the quality gate: a lossy gradient against fp32's, at the same weights and on the same batch."""

    step: int
    angle_degrees: float
    noise_to_signal: float  # the squared norm of their difference, over that of fp32's
    clipped_share: float  # of the values that were cast, those beyond the format's largest


@dataclass(frozen=True, kw_only=True)
class Failure:
    status: Literal["oom", "rejected", "timeout", "failed"]
    message: str
    traceback: str = ""
    of_host: bool = (
        False  # it ran out of room to offload to, which says nothing of the device's memory
    )
    of_machine: bool = False  # a lost rank, a hang or a broken link, which another run may not meet


@dataclass(frozen=True)
class PruningPoint:
    """After this step the ranks wait, while the steps so far decide whether the run is cut short."""

    step: int
    should_stop: Callable[[Sequence[Step]], bool]


Checkpoint = PruningPoint  # its released name

Reading = Trace | Slice | Calibration  # the one and last result of a trainer that reports no steps
Event = Started | Step | Probe | Failure | Reading
Trainer = Callable[[Run, Rank], Iterator[Event]]
Kind = TypeVar("Kind")


@dataclass(frozen=True, kw_only=True)
class Report:
    """A run's events. Of several failures, the likeliest root cause is the first."""

    events: tuple[Event, ...]
    device_s: float  # for which it held its devices, summed over them

    def first(self, kind: type[Kind]) -> Kind | None:
        return next((event for event in self.events if isinstance(event, kind)), None)

    @property
    def failure(self) -> Failure:
        """Of one that lacks its reading."""
        return self.first(Failure) or Failure(
            status="failed", message="The trainer ended without a result."
        )
