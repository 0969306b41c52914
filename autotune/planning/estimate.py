"""One recipe's predicted figures, as `plan`, `explain` and `shape` report them."""

from dataclasses import dataclass
from typing import Any

from autotune.planning.ranking import Ranking
from autotune.priors.account import speed_of_light_s
from autotune.priors.uncertainty import Uncertainty, fit_verdict, uncertainty_of
from autotune.schema.outcome import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.units import GIB


@dataclass(frozen=True)
class Estimate:
    problem: Problem
    recipe: Recipe
    prediction: Prediction
    host_bytes: float  # of a node, for offload
    disk_bytes: float

    @classmethod
    def of(cls, ranking: Ranking, row: int) -> "Estimate":
        problem, estimates = ranking.problem, ranking.estimates
        offloaded = float(estimates.host_bytes[row]), float(estimates.disk_bytes[row])
        return cls(problem, ranking.recipes[row], estimates.prediction(problem, row), *offloaded)

    @property
    def label(self) -> str:
        return self.problem.label(self.recipe)

    @property
    def mfu(self) -> float:
        return speed_of_light_s(self.problem, self.recipe) / self.prediction.step_time_s

    @property
    def uncertainty(self) -> Uncertainty:
        return uncertainty_of(self.problem, self.recipe)

    @property
    def speed_interval(self) -> tuple[float, float]:
        return self.uncertainty.interval(self.prediction.tokens_per_s_per_device)

    @property
    def fit(self) -> str:
        return fit_verdict(self.prediction.fit_probability)

    @property
    def tokens_per_s(self) -> float:
        return self.problem.job.tokens_per_step / self.prediction.step_time_s

    @property
    def cost_per_billion_tokens(self) -> float | None:
        return self.problem.cluster.cost_per_billion_tokens(self.prediction.tokens_per_s_per_device)

    @property
    def days(self) -> float | None:
        """For `job.tokens`, as are the next two. Restarts, evaluation and checkpoints are not in them."""
        return self.problem.job.tokens and self.problem.job.tokens / self.tokens_per_s / 86_400

    @property
    def cost(self) -> float | None:
        tokens, price = self.problem.job.tokens, self.problem.cluster.price_per_device_hour
        return tokens and price and price * self._device_hours(tokens)

    @property
    def energy_kwh(self) -> float | None:
        """Of the devices alone, at their rated power."""
        tokens, power_w = self.problem.job.tokens, self.problem.cluster.power_w
        return tokens and power_w and power_w / 1000 * self._device_hours(tokens)

    def _device_hours(self, tokens: float) -> float:
        return tokens / self.prediction.tokens_per_s_per_device / 3600

    @property
    def emulated(self) -> bool:
        return self.problem.framework.built_in and self.problem.emulates(self.recipe)

    def to_json(self) -> dict[str, Any]:
        """The public `entry` document, with what only a prediction has."""
        problem, prediction, cluster = self.problem, self.prediction, self.problem.cluster
        return {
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
            "lossy_choices": self.recipe.lossy_choices,
            "emulated": self.emulated,
            "time_evidence": "predicted",
            "memory_evidence": "predicted",
            **{
                name: getattr(self, name)
                for name in ("days", "cost", "cost_per_billion_tokens", "energy_kwh")
            },
        }
