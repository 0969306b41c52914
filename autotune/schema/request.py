"""Everything that a command was asked to do, once it has passed the door."""

from dataclasses import asdict, dataclass, field, replace

from autotune.schema.errors import BadInput, require_positive
from autotune.schema.framework import Framework
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, Recipe
from autotune.schema.run import Run, check_steps


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    top: int = 10  # recipes or shapes to list

    def __post_init__(self) -> None:
        require_positive("plan", top=self.top)


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    trials: int  # the most distinct recipes to try in all, the baseline included
    min_fit_probability: float
    concurrency: int | None = None  # the most trials at once; None means as many as there are devices for

    def __post_init__(self) -> None:
        require_positive("search", trials=self.trials, concurrency=self.concurrency)
        if not 0 <= self.min_fit_probability < 1:
            raise BadInput(f"search.min_fit_probability={self.min_fit_probability} must be at least 0 and below 1.")


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    entry: str  # the dotted name of a Trainer, imported inside workers only
    steps: int
    warmup_steps: int
    timeout_s: float | None = None  # None derives a deadline from the predicted time
    emulate: bool = False

    def __post_init__(self) -> None:
        require_positive("trainer", timeout_s=self.timeout_s)
        check_steps(self.steps, self.warmup_steps)
        if "." not in self.entry or not all(part.isidentifier() for part in self.entry.split(".")):
            raise BadInput(f"trainer.entry={self.entry} must be a dotted name, such as my_package.my_module.run.")


@dataclass(frozen=True, kw_only=True)
class RaySettings:
    address: str | None = None  # None starts an instance of our own, on loopback
    start_timeout_s: float = 300

    def __post_init__(self) -> None:
        require_positive("ray", start_timeout_s=self.start_timeout_s)
        if self.address == "local":  # to Ray, that is a new instance, but one that listens on every interface
            raise BadInput("ray.address=local is not a cluster to join. Leave it out to run on this machine.")
        if self.address and "://" in self.address:
            raise BadInput(
                f"ray.address={self.address} is not a head's host:port. Ray Client cannot stream a trial's steps, "
                "so run autotune on a node of the cluster, with ray.address=auto or ray.address=HOST:6379."
            )


@dataclass(frozen=True, kw_only=True)
class Request:
    problem: Problem
    axes: Axes
    plan: PlanSettings
    search: SearchSettings
    trainer: TrainerSettings
    ray: RaySettings
    out: str | None = None
    text: str = field(repr=False)  # the content of job.data
    notes: tuple[str, ...] = ()  # what the door changed or left out, for the user to read

    def run(self, recipe: Recipe) -> Run:
        return Run(
            problem=replace(self.problem, framework=Framework()),  # a trainer has no use for a profile
            recipe=recipe,
            steps=self.trainer.steps,
            warmup_steps=self.trainer.warmup_steps,
            text=self.text,
        )

    def pinned_to(self, recipe: Recipe) -> "Request":
        return replace(self, axes={name: (value,) for name, value in asdict(recipe).items()}, out=None)
