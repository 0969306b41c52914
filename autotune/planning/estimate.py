"""One recipe's predicted figures, as `plan`, `explain` and `shape` report them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from autotune.frameworks.vocabulary import recipe_in_words
from autotune.planning.correction import Correction, corrected_account, correction_of
from autotune.planning.duration import Duration
from autotune.planning.goodput import interruptions_of
from autotune.planning.ranking import Estimator, Ranking
from autotune.priors.account import Account, account_of, speed_of_light_s
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.uncertainty import Uncertainty, fit_verdict, uncertainty_of
from autotune.schema.comparable import emulates_technique, needs_more_steps, speed_remark
from autotune.schema.lossy_choices import lossy_settings
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.units import GIB


@dataclass(frozen=True)
class Estimate:
    """A recipe with its prediction, and the figures that follow from that.

    `days`, `cost` and `energy_kwh` are for `job.tokens`, and None without it. They include
    failures, restarts and checkpoints, and leave out evaluation.
    """

    problem: Problem
    recipe: Recipe
    prediction: Prediction
    host_bytes: float  # offloaded to each node's memory
    disk_bytes: float  # offloaded to each node's disk
    transfer_share: float  # of the step
    launch_share: float  # of the step
    correction: Correction | None = None
    """How `search.history` changed the prediction, if it did."""

    @classmethod
    def of(cls, ranking: Ranking, row: int) -> Self:
        """Return the estimate in one row of a ranking."""
        estimates = ranking.estimates
        return cls(
            problem=ranking.problem,
            recipe=ranking.recipes[row],
            prediction=estimates.prediction(ranking.problem, row),
            host_bytes=float(estimates.host_bytes[row]),
            disk_bytes=float(estimates.disk_bytes[row]),
            transfer_share=float(estimates.transfer_share[row]),
            launch_share=float(estimates.launch_share[row]),
            correction=correction_of(estimates, row),
        )

    @classmethod
    def of_recipe(
        cls, problem: Problem, recipe: Recipe, estimator: Estimator = estimate_recipes
    ) -> Self:
        """Return the estimate of one recipe, which by default is the prior's own."""
        recipes = Recipes.of([recipe])
        return cls.of(Ranking(problem, recipes, estimator(problem, recipes)), 0)

    @property
    def label(self) -> str:
        """The recipe's short name, such as "mb4 zero3 bf16"."""
        return self.problem.label(self.recipe)

    @property
    def name(self) -> str:
        """The recipe's name for a reader: its label, or a fine-tuning tool's own keys."""
        return recipe_in_words(self.problem, self.recipe)

    @property
    def mfu(self) -> float:
        """The model FLOPs utilization, as a share of the devices' peak."""
        return speed_of_light_s(self.problem, self.recipe) / self.prediction.step_time_s

    @property
    def account(self) -> Account:
        """Where the memory and the time go. The parts add up to the prediction."""
        if self.correction is None:
            return account_of(self.problem, self.recipe)
        lessons = self.correction.basis.lessons
        return corrected_account(self.problem, self.recipe, self.prediction, lessons)

    @property
    def uncertainty(self) -> Uncertainty:
        """How far the predicted speed can be trusted."""
        problem, recipe = self.problem, self.recipe
        of_prior = uncertainty_of(problem, recipe, self.transfer_share, self.launch_share)
        return (
            self.correction.uncertainty(problem, recipe, of_prior) if self.correction else of_prior
        )

    @property
    def speed_interval(self) -> tuple[float, float]:
        """The prediction interval of the tokens/s/device."""
        return self.uncertainty.interval(self.prediction.tokens_per_s_per_device)

    @property
    def fit(self) -> str:
        """The chance of fitting in words: "fits", "borderline" or "does not fit"."""
        return fit_verdict(self.prediction.fit_probability)

    @property
    def tokens_per_s(self) -> float:
        """The throughput of the whole cluster."""
        return self.problem.job.tokens_per_step / self.prediction.step_time_s

    @property
    def cost_per_billion_tokens(self) -> float | None:
        """The cost of a billion tokens, if the cluster has a price."""
        return self.problem.cluster.cost_per_billion_tokens(self.prediction.tokens_per_s_per_device)

    @cached_property
    def duration(self) -> Duration | None:
        """The time of the whole training, with what interrupts it."""
        job = self.problem.job
        if job.tokens is None:
            return None
        return Duration(
            training_s=job.tokens / self.tokens_per_s,
            step_s=self.prediction.step_time_s,
            time_error=self.uncertainty.error,
            interruptions=interruptions_of(self.problem, self.recipe),
            deadline_days=job.days,
        )

    @property
    def days(self) -> float | None:
        """How long the training takes."""
        return self.duration.days if self.duration else None

    @property
    def days_interval(self) -> tuple[float, float] | None:
        """The prediction interval of the days, over both the speed and the failure rate."""
        return self.duration.days_interval if self.duration else None

    @property
    def cost(self) -> float | None:
        """The cost of the training, if the cluster has a price."""
        price = self.problem.cluster.price_per_device_hour
        if self.days is None or price is None:
            return None
        return price * self._device_hours(self.days)

    @property
    def energy_kwh(self) -> float | None:
        """The energy that the devices alone use in the training, at their rated power."""
        power_w = self.problem.cluster.power_w
        if self.days is None or power_w is None:
            return None
        return power_w / 1000 * self._device_hours(self.days)

    def _device_hours(self, days: float) -> float:
        return 24 * days * self.problem.cluster.devices

    @property
    def lossy_choices(self) -> list[str]:
        """The settings that change what is learned, each as it is typed."""
        return lossy_settings(self.recipe, self.problem)

    @property
    def emulates_format(self) -> bool:
        """Whether the built-in trainer would emulate the recipe's number format."""
        return self.problem.framework.built_in and self.problem.emulates(self.recipe)

    @property
    def emulates_technique(self) -> bool:
        """Whether the cluster has only the numerics of the recipe's technique."""
        return emulates_technique(self.problem, self.recipe.technique)

    @property
    def emulated(self) -> bool:
        """Whether the built-in trainer would emulate the recipe's format or its technique."""
        return self.emulates_format or self.emulates_technique

    @property
    def speed_remark(self) -> str:
        """The words that follow its speed or its time, if those compare with no other's."""
        return speed_remark(self.problem, self.recipe.technique)

    def to_json(self) -> dict[str, Any]:
        """Return the public `entry` document, with the keys that only a prediction has."""
        problem, prediction = self.problem, self.prediction
        cluster, job = problem.cluster, problem.job
        return {
            "job": {
                "seq_len": job.seq_len,
                "global_batch": job.global_batch,
                "adapter": job.adapter,
                "task": job.task,
            },
            "recipe": self.recipe.to_json(),
            "dp": problem.dp(self.recipe),
            "accumulation_steps": problem.accumulation_steps(self.recipe),
            **problem.routing_json,
            "cluster": {"device": cluster.device, "devices": cluster.devices, "name": cluster.name},
            "tokens_per_s_per_device": prediction.tokens_per_s_per_device,
            "tokens_per_s_per_device_interval": list(self.speed_interval),
            "no_runs_like": list(self.uncertainty.unlike),
            "step_time_s": prediction.step_time_s,
            "mfu": self.mfu,
            "peak_gib": prediction.peak_bytes / GIB,
            "host_gib_per_node": self.host_bytes / GIB,
            "disk_gib_per_node": self.disk_bytes / GIB,
            "fit_probability": prediction.fit_probability,
            "fit": self.fit,
            "lossy_choices": self.lossy_choices,
            "emulated": self.emulated,
            "needs_more_steps": needs_more_steps(problem, self.recipe.technique),
            "time_evidence": "predicted",
            "memory_evidence": "predicted",
            "corrected_by_runs": self.correction.runs if self.correction else 0,
            "days": self.days,
            "days_interval": list(self.duration.days_interval) if self.duration else None,
            "training": self.duration.to_json() if self.duration else None,
            "cost": self.cost,
            "cost_per_billion_tokens": self.cost_per_billion_tokens,
            "energy_kwh": self.energy_kwh,
        }
