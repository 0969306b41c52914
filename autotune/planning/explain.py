"""One recipe: where its memory and time go, and which sizing rules it breaks."""

from dataclasses import asdict, dataclass
from typing import Any

from autotune.planning.bottlenecks import steps_in_backward
from autotune.planning.estimate import Estimate
from autotune.planning.ranking import Ranking
from autotune.priors.account import Account, account_of, speed_of_light_s
from autotune.priors.columns import Recipes
from autotune.priors.findings import Finding, findings_of
from autotune.priors.predict import estimate_recipes
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Axes, Recipe
from autotune.schema.request import Request
from autotune.schema.units import GIB
from autotune.search.space import legal_space

# Where a stated field rules out the usual value of an earlier one, these are opened, one more at a time.
FREED_IN_TURN = ("sequence_parallel", "vpp", "zero", "recompute", "micro_batch")
SMALLEST_SAVING = 0.05


@dataclass(frozen=True)
class Explanation:
    estimate: Estimate
    account: Account
    findings: list[Finding]

    @property
    def speed_of_light_s(self) -> float:
        return speed_of_light_s(self.estimate.problem, self.estimate.recipe)

    @property
    def in_backward(self) -> Estimate | None:
        """The recipe with its update in backward, if that would lower the peak by enough to mention."""
        other = steps_in_backward(self.estimate)
        helps = (
            other
            and other.prediction.peak_bytes
            <= (1 - SMALLEST_SAVING) * self.estimate.prediction.peak_bytes
        )
        return other if helps else None

    def to_json(self) -> dict[str, Any]:
        problem, account = self.estimate.problem, self.account
        return {
            **self.estimate.to_json(),
            "parameters": problem.model.parameters,
            "memory_gib": _in_gib(account.fullest.memory_bytes),
            "context_gib": account.context_bytes / GIB,
            "memory_limit_gib": problem.cluster.memory_bytes / GIB,
            "stages": [
                {
                    "layers": stage.layers,
                    "micro_batches_in_flight": stage.micro_batches_in_flight,
                    "peak_gib": stage.peak_bytes / GIB,
                    "memory_gib": _in_gib(stage.memory_bytes),
                }
                for stage in account.stages
            ],
            "time_s": account.time_s,
            "speed_of_light_s": self.speed_of_light_s,
            "findings": [asdict(finding) for finding in self.findings],
        }


def _in_gib(sizes_bytes: dict[str, float]) -> dict[str, float]:
    return {name: size / GIB for name, size in sizes_bytes.items()}


def explain(request: Request) -> Explanation:
    """A field that the request leaves open has the framework's usual value, whether or not that fits."""
    problem, recipe = request.problem, _stated_recipe(request)
    recipes = Recipes.of([recipe])
    estimate = Estimate.of(Ranking(problem, recipes, estimate_recipes(problem, recipes)), 0)
    return Explanation(estimate, account_of(problem, recipe), findings_of(problem, recipe))


def _stated_recipe(request: Request) -> Recipe:
    problem, errors = request.problem, []
    axes: Axes = {field: values or () for field, values in request.axes.items()}
    for_export = not request.trainer.is_command  # the user's own command needs none
    for freed in (None, *FREED_IN_TURN):
        if freed:
            axes[freed] = request.axes[freed] or None
        try:
            return min(
                legal_space(problem, axes, for_export=for_export).recipes, key=problem.complexity
            )
        except BadInput as error:
            errors.append(error)
    raise errors[0]
