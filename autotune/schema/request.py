"""A request holds everything that a command was asked to do, as checked and typed settings."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal, get_args

from autotune.schema.dataset import DatasetLengths
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.framework import Framework
from autotune.schema.gate import GateSettings
from autotune.schema.job import Job
from autotune.schema.kept import KeptSettings
from autotune.schema.launcher import LauncherSettings
from autotune.schema.model import Model
from autotune.schema.offers import Offer, PriceList
from autotune.schema.outcome import Outcome
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Axes, Choice, Extra, Recipe, as_typed
from autotune.schema.reports import Setup
from autotune.schema.run import Run
from autotune.schema.trainer import TrainerSettings

Objective = Literal["throughput", "memory", "cost"]
MLFLOW_PREFIX = "mlflow:"  # before an experiment's name, in `search.history`


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    """The `plan.*` settings say how much a plan lists."""

    top: int = 10
    """The number of recipes, or of model shapes, to list."""
    prices: str | None = None
    """A CSV table of devices or instances with their hourly prices, in place of `cluster=`. A plan
    ranks them by the cost of the job."""

    def __post_init__(self) -> None:
        require_positive("plan", top=self.top)


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """The `search.*` settings say what a sweep looks for, and what it may spend."""

    sampler: Literal["belief", "tpe", "random", "grid"] = "belief"
    """What chooses the next trial. `belief` is the surrogate: the cost model, corrected by every
    result so far."""
    objective: tuple[Objective, ...] = ("throughput",)
    """What to optimise: `throughput`, `memory` or `cost`. Several ask for a Pareto front."""
    trials: int = 8
    """The most distinct recipes to try in all. The baseline counts, and repeats do not."""
    time_s: float | None = None
    """The time for one command, in seconds, with its start-up and its confirmation runs. It
    stands still while all the sweep's jobs wait in a queue."""
    gpu_hours: float | None = None
    """The GPU-hours that the sweep may spend in all, over every command that resumes it. Only the
    time for which runs hold their devices counts, and not their wait in a queue."""
    tolerance: float = 0.02
    """A gain of this share or less does not matter. It may be written as `2%`."""
    headroom: float = 0.05
    """The share of a device's memory that the winner leaves free. It may be written as `5%`."""
    finalists: int = 3
    """The most trials to measure again in the confirmation runs, beside your baseline."""
    repeats: int = 2
    """How often each finalist is measured again."""
    prune: bool | None = None
    """Whether slow trials are cut short. By default they are, except with the `grid` sampler, the
    `memory` objective or a Pareto front."""
    history: tuple[str, ...] = ()
    """Earlier runs to learn from: run tables, the folders of sweeps, training logs, and MLflow's
    runs, as `mlflow:EXPERIMENT` or the path of a store."""
    min_fit_probability: float | None = None
    """Recipes less likely than this to fit are not ranked or tried, and `0` takes any. By default
    a plan and the start of a sweep need 0.5, and a trial needs 0.1."""
    concurrency: int | None = None
    """The most trials to run at once. By default it is as many as there are devices for, or one if
    they may offload or run your own command. With `launcher=slurm`, it is three jobs."""
    seed: int = 0
    """The seed of the `tpe` and `random` samplers."""
    must_pass: bool = False
    """Whether the sweep is a test. It then tries even what may not fit, prints no winner, and exits
    with 1 if a trial fails or a case is not reached."""

    def __post_init__(self) -> None:
        require_positive(
            "search",
            trials=self.trials,
            time_s=self.time_s,
            gpu_hours=self.gpu_hours,
            finalists=self.finalists,
            concurrency=self.concurrency,
        )
        for name in ("tolerance", "headroom", "min_fit_probability"):
            share = getattr(self, name)
            if share is not None and not 0 <= share < 1:
                raise BadInput(f"search.{name}={share} must be at least 0 and below 1: 0.05 is 5%.")
        for name in ("repeats", "seed"):
            if getattr(self, name) < 0:
                raise BadInput(f"search.{name}={getattr(self, name)} must not be negative.")
        if not self.objective:
            raise BadInput(
                f"search.objective has no value. Choose from: {', '.join(get_args(Objective))}."
            )
        if self.prune and not self._seeks_only_speed:
            raise BadInput(
                "search.prune=true needs throughput or cost as the one objective. Leave it out."
            )

    @property
    def seeks_speed(self) -> bool:
        """Whether throughput or cost is an objective. On one cluster, the fastest is cheapest."""
        return self.objective != ("memory",)

    @property
    def seeks_memory(self) -> bool:
        """Whether memory is an objective."""
        return "memory" in self.objective

    @property
    def likely_to_fit(self) -> float:
        """The least probability of fitting at which a recipe counts as predicted to fit."""
        return 0.5 if self.min_fit_probability is None else self.min_fit_probability

    @property
    def stops_by_itself(self) -> bool:
        """Whether the search ends once no further trial is worth its cost."""
        return self.sampler == "belief" and self.tolerance > 0

    @property
    def prunes(self) -> bool:
        """Whether slow trials are cut short. By default they are wherever one is of no use."""
        if self.prune is not None:
            return self.prune
        return self._seeks_only_speed and self.sampler != "grid"

    @property
    def _seeks_only_speed(self) -> bool:
        return len(self.objective) == 1 and self.seeks_speed


@dataclass(frozen=True, kw_only=True)
class RaySettings:
    """The `ray.*` settings say which Ray cluster runs the trials."""

    address: str | None = None
    """A Ray cluster to join: `auto` or `HOST:PORT`. By default a private instance is started, which
    listens on loopback only."""
    start_timeout_s: float = 300
    """How many seconds to wait for free devices, and for the workers to start."""

    def __post_init__(self) -> None:
        require_positive("ray", start_timeout_s=self.start_timeout_s)
        # To Ray, `local` is a new instance, but one that listens on every interface.
        if self.address == "local":
            raise BadInput(
                "ray.address=local is not a cluster to join. Leave it out to run on this machine."
            )
        if self.address and "://" in self.address:
            raise BadInput(
                f"ray.address={self.address} is not a head's host:port. Ray Client cannot stream "
                "a trial's steps, so run autotune on a node of the cluster, with ray.address=auto "
                "or ray.address=HOST:6379."
            )


@dataclass(frozen=True, kw_only=True)
class Case:
    """A case is one named recipe that a config lists for a sweep to try."""

    name: str
    overrides: str  # as they were written
    model: Model
    recipe: Recipe
    job: Job | None = None  # if it has its own, in which case its model has the case's name


@dataclass(frozen=True, kw_only=True)
class Request:
    """A request is the problem, the recipes to consider for it, and the settings of the work."""

    problem: Problem
    """The model, the job, the cluster and the framework."""
    axes: Axes
    """The values to search for each recipe field."""
    extra_axes: dict[str, tuple[Choice, ...]] = field(default_factory=dict)
    """The values of each switch of the user's own script. The baseline's value is the first."""
    model_axes: tuple[str, ...] = ()
    """The model's fields that are searched."""
    other_models: tuple[Model, ...] = ()
    """The models on those axes, beside the problem's own."""
    cases: tuple[Case, ...] = ()
    """The very recipes for a sweep to try, in place of the axes. Each is a name with overrides."""
    baseline: Recipe | None = None
    """Your own recipe, to compare the winner with: a file, a sweep's folder, single fields, a
    Megatron argument dump or a DeepSpeed JSON."""
    kept: KeptSettings | None = None
    """The settings in the baseline's file that no recipe field holds."""
    plan: PlanSettings
    search: SearchSettings
    trainer: TrainerSettings
    gate: GateSettings = field(default_factory=GateSettings)
    ray: RaySettings
    launcher: LauncherSettings = field(default_factory=LauncherSettings)
    out: str | None = None
    """The sweep's folder, or what `calibrate`, `export` or `report` writes."""
    text: str = field(repr=False)
    """The content of `job.data`."""
    notes: tuple[str, ...] = ()
    """What was changed or left out as the settings were read, for the user to see."""
    framework_notes: tuple[str, ...] = ()
    """Those of the notes that hold only for this framework."""
    awaits_calibration: bool = False
    """Whether the cluster is this machine, and its rates are neither stated nor cached."""
    stand_in: Framework | None = None
    """The built-in trainer's profile, if it runs the trials for another framework."""
    setup: Setup | None = field(default=None, repr=False)
    """What the first run of the command after `--` showed. It is not a part of the config."""
    compared: tuple[tuple[str, Any], ...] = ()
    """The keys and values that tell this request from the others of a plan, but for its cluster."""
    offer: Offer | None = None
    """The row of `plan.prices` that the cluster comes from."""
    price_list: PriceList | None = field(default=None, repr=False)
    """The whole of that table, with the rows that gave no request."""
    dataset: DatasetLengths | None = field(default=None, repr=False)
    """What was read from `job.dataset`."""

    @property
    def extras(self) -> list[Extra]:
        """Every combination of the user's switches. The first is the baseline's."""
        settings_by_switch = [
            [(name, value) for value in values] for name, values in sorted(self.extra_axes.items())
        ]
        return list(product(*settings_by_switch))

    @property
    def is_native(self) -> bool:
        """Whether the built-in trainer both runs the trials and is the framework being tuned."""
        return self.problem.framework.built_in and not self.trainer.capabilities.runs_own_command

    @property
    def runs_here(self) -> bool:
        """Whether trials run on this machine, and not on a Ray cluster or in a queue."""
        return self.ray.address is None and not self.launcher.is_queued

    @property
    def problems(self) -> list[Problem]:
        """The problem of each model that is searched. The first is the baseline's."""
        return [self.problem, *map(self.problem_of, self.other_models)]

    def problem_of(self, model: Model | None) -> Problem:
        """Return the problem with that model, and with its case's job if the case has one."""
        own_jobs = (case.job for case in self.cases if case.job and case.model == model)
        job = next(own_jobs, self.problem.job)
        return replace(self.problem, model=model or self.problem.model, job=job)

    @property
    def most_peak_bytes(self) -> float:
        """The highest peak memory that still leaves the headroom, as a winner should."""
        return (1 - self.search.headroom) * self.problem.cluster.most_memory_bytes

    def leaves_headroom(self, outcome: Outcome) -> bool:
        """Return whether a run finished, and nothing shows that it left too little memory free.

        A peak that is only predicted does not count against a whole job that has run.
        """
        figures = outcome.figures
        if figures is None:
            return False
        if outcome.is_full and figures.memory_evidence == "predicted":
            return True
        return figures.peak_bytes <= self.most_peak_bytes

    def complexity(self, recipe: Recipe) -> tuple[int, ...]:
        """Return a sort key that puts simpler recipes first. Changed switches break a tie."""
        changed_switches = sum(value != self.extra_axes[name][0] for name, value in recipe.extra)
        return *self.problem.complexity(recipe), changed_switches

    def shape_of(self, model: Model) -> dict[str, Choice]:
        """Return the model's value on each of the model axes."""
        return {name: getattr(model, name) for name in self.model_axes}

    def shape_label(self, model: Model) -> str:
        """Return the words that tell this model from the others. They are empty if it is alone."""
        if self.cases and self.model_axes:
            return model.name
        return " ".join(f"{name}={as_typed(value)}" for name, value in self.shape_of(model).items())

    def label(self, model: Model, recipe: Recipe) -> str:
        """Return the short name of a trial of that model and recipe."""
        if self.trainer.capabilities.edits_command and self.baseline:
            changed = tuple(switch for switch in recipe.extra if switch not in self.baseline.extra)
            recipe = replace(recipe, extra=changed)
        label = recipe.label if self.problem.framework.built_in else self.problem.label(recipe)
        return f"{self.shape_label(model)} {label}".strip()

    def run(self, recipe: Recipe, model: Model | None = None) -> Run:
        """Return what a trainer is given for one trial of the recipe."""
        problem = self.problem_of(model)
        if not problem.trials_in_transformers:  # other trainers have no use for a profile
            # A trace replays its allocations as the framework's own allocator would serve them.
            expandable = problem.framework.expandable_segments
            problem = replace(problem, framework=Framework(expandable_segments=expandable))
        return Run(
            problem=problem,
            recipe=recipe,
            steps=self.trainer.steps,
            warmup_steps=self.trainer.warmup_steps,
            text=self.text,
            kept=self.kept,
        )

    def run_to_export(self, recipe: Recipe) -> Run:
        """Return the run that an export writes. Another framework's needs its whole profile."""
        run = self.run(recipe)
        return run if self.problem.framework.built_in else replace(run, problem=self.problem)

    def pinned_to(self, recipe: Recipe, model: Model | None = None) -> "Request":
        """Return the request that runs this one recipe in full, and searches nothing."""
        kind = self.trainer.kind if self.trainer.capabilities.runs_own_command else "full"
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
            trainer=replace(self.trainer, kind=kind, screen=None),
            launcher=LauncherSettings(),
            out=None,
        )
