"""Everything that a command was asked to do, once it has passed the door."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal, get_args

from autotune.schema.errors import BadInput, require_positive
from autotune.schema.framework import Framework
from autotune.schema.gate import GateSettings
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Axes, Choice, Extra, Recipe, as_typed
from autotune.schema.run import Run
from autotune.schema.trainer import TrainerSettings

Objective = Literal["throughput", "memory", "cost"]


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    top: int = 10  # recipes or shapes to list

    def __post_init__(self) -> None:
        require_positive("plan", top=self.top)


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    sampler: Literal["belief", "tpe", "random", "grid"] = "belief"
    objective: tuple[Objective, ...] = ("throughput",)  # several ask for a Pareto front
    trials: int = 8  # the most distinct recipes to try in all, the baseline included
    time_s: float | None = None  # of one command, the finals included
    tolerance: float = 0.02  # a gain of this share or less does not matter
    headroom: float = 0.05  # the share of memory that the winner leaves free
    finalists: int = 3  # beside the user's baseline
    repeats: int = 2  # of each finalist
    prune: bool | None = None  # None means wherever a slow trial is of no use
    history: tuple[str, ...] = ()  # run tables, and folders of sweeps
    min_fit_probability: float | None = (
        None  # None asks for an even chance, but lets a search run a promising risk
    )
    concurrency: int | None = (
        None  # the most trials at once; None means as many as there are devices for
    )
    seed: int = 0  # of tpe and random
    must_pass: bool = False  # the sweep is a test, which fails if a trial does

    def __post_init__(self) -> None:
        require_positive(
            "search",
            trials=self.trials,
            time_s=self.time_s,
            finalists=self.finalists,
            concurrency=self.concurrency,
        )
        for name in ("tolerance", "headroom", "min_fit_probability"):
            if not 0 <= (share := getattr(self, name) or 0) < 1:
                raise BadInput(f"search.{name}={share} must be at least 0 and below 1: 0.05 is 5%.")
        for name in ("repeats", "seed"):
            if getattr(self, name) < 0:
                raise BadInput(f"search.{name}={getattr(self, name)} must not be negative.")
        if not self.objective:
            raise BadInput(
                f"search.objective has no value. Choose from: {', '.join(get_args(Objective))}."
            )
        if self.prune and not self._only_the_fastest_matter:
            raise BadInput(
                "search.prune=true needs throughput or cost as the one objective. Leave it out."
            )

    @property
    def seeks_speed(self) -> bool:
        """On one cluster, the cheapest token is the fastest."""
        return self.objective != ("memory",)

    @property
    def seeks_memory(self) -> bool:
        return "memory" in self.objective

    @property
    def likely_to_fit(self) -> float:
        return 0.5 if self.min_fit_probability is None else self.min_fit_probability

    @property
    def stops_by_itself(self) -> bool:
        return self.sampler == "belief" and self.tolerance > 0

    @property
    def prunes(self) -> bool:
        return (
            (self._only_the_fastest_matter and self.sampler != "grid")
            if self.prune is None
            else self.prune
        )

    @property
    def _only_the_fastest_matter(self) -> bool:
        return len(self.objective) == 1 and self.seeks_speed


@dataclass(frozen=True, kw_only=True)
class RaySettings:
    address: str | None = None  # None starts an instance of our own, on loopback
    start_timeout_s: float = 300

    def __post_init__(self) -> None:
        require_positive("ray", start_timeout_s=self.start_timeout_s)
        if (
            self.address == "local"
        ):  # to Ray, that is a new instance, but one that listens on every interface
            raise BadInput(
                "ray.address=local is not a cluster to join. Leave it out to run on this machine."
            )
        if self.address and "://" in self.address:
            raise BadInput(
                f"ray.address={self.address} is not a head's host:port. Ray Client cannot stream a trial's steps, "
                "so run autotune on a node of the cluster, with ray.address=auto or ray.address=HOST:6379."
            )


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    overrides: str  # as they were written
    model: Model
    recipe: Recipe
    job: Job | None = None  # if it has its own. Its model then has the case's name


@dataclass(frozen=True, kw_only=True)
class Request:
    problem: Problem
    axes: Axes
    extra_axes: dict[str, tuple[Choice, ...]] = field(
        default_factory=dict
    )  # each starts with the baseline's value
    model_axes: tuple[str, ...] = ()  # the model's fields that are searched
    other_models: tuple[Model, ...] = ()  # on those axes, beside the problem's own
    cases: tuple[Case, ...] = ()  # to try in place of the axes
    baseline: Recipe | None = None  # the user's own recipe
    plan: PlanSettings
    search: SearchSettings
    trainer: TrainerSettings
    gate: GateSettings = field(default_factory=GateSettings)
    ray: RaySettings
    out: str | None = None
    text: str = field(repr=False)  # the content of job.data
    notes: tuple[str, ...] = ()  # what the door changed or left out, for the user to read
    awaits_calibration: bool = (
        False  # the cluster is this machine, and its rates are neither stated nor cached
    )
    stand_in: Framework | None = (
        None  # the built-in trainer's profile, if it runs the trials for another framework
    )

    @property
    def extras(self) -> list[Extra]:
        """Every mix of the user's switches. The first is the baseline's."""
        return list(
            product(
                *(
                    [(name, value) for value in self.extra_axes[name]]
                    for name in sorted(self.extra_axes)
                )
            )
        )

    @property
    def is_native(self) -> bool:
        """The built-in trainer runs the trials, and is what they are for."""
        return self.problem.framework.built_in and not self.trainer.is_command

    @property
    def problems(self) -> list[Problem]:
        return [self.problem, *map(self.problem_of, self.other_models)]

    def problem_of(self, model: Model | None) -> Problem:
        job = next(
            (case.job for case in self.cases if case.job and case.model == model), self.problem.job
        )
        return replace(self.problem, model=model or self.problem.model, job=job)

    @property
    def most_peak_bytes(self) -> float:
        """For a winner."""
        return (1 - self.search.headroom) * self.problem.cluster.memory_bytes

    def complexity(self, recipe: Recipe) -> tuple[int, ...]:
        """The problem's, and then how many switches are not the baseline's."""
        switched = sum(value != self.extra_axes[name][0] for name, value in recipe.extra)
        return *self.problem.complexity(recipe), switched

    def shape_of(self, model: Model) -> dict[str, Choice]:
        return {name: getattr(model, name) for name in self.model_axes}

    def shape_label(self, model: Model) -> str:
        if self.cases and self.model_axes:
            return model.name
        return " ".join(f"{name}={as_typed(value)}" for name, value in self.shape_of(model).items())

    def label(self, model: Model, recipe: Recipe) -> str:
        label = recipe.label if self.problem.framework.built_in else self.problem.label(recipe)
        return f"{self.shape_label(model)} {label}".strip()

    def run(self, recipe: Recipe, model: Model | None = None) -> Run:
        return Run(
            # A trainer has no use for a profile.
            problem=replace(self.problem_of(model), framework=Framework()),
            recipe=recipe,
            steps=self.trainer.steps,
            warmup_steps=self.trainer.warmup_steps,
            text=self.text,
        )

    def pinned_to(self, recipe: Recipe, model: Model | None = None) -> "Request":
        return replace(
            self,
            problem=self.problem_of(model),
            axes={name: (getattr(recipe, name),) for name in RECIPE_FIELDS},
            extra_axes={name: (value,) for name, value in recipe.extra},
            model_axes=(),
            other_models=(),
            cases=(),
            baseline=None,
            search=replace(self.search, history=()),
            trainer=replace(
                self.trainer, kind="command" if self.trainer.is_command else "full", screen=None
            ),
            out=None,
        )
