"""Explain one recipe: where its memory and time go, and which sizing rules it breaks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from autotune.frameworks.legality import why_not_exported
from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.config.request import load_request
from autotune.planning.estimate import Estimate
from autotune.planning.history import estimator_for
from autotune.planning.lossy import with_step_in_backward
from autotune.planning.ranking import Estimator, Ranking
from autotune.planning.stage_choices import StageChoices
from autotune.planning.stage_search import solved_recipe
from autotune.priors.account import Account, speed_of_light_s
from autotune.priors.columns import Recipes
from autotune.priors.findings import Finding, findings_of
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Axes, Recipe
from autotune.schema.request import Request
from autotune.schema.units import GIB
from autotune.search.space import legal_space

# Where a stated field rules out the default of an earlier one, these are opened one by one.
OPENED_IN_TURN = ("sequence_parallel", "vpp", "zero", "recompute", "micro_batch")
SMALLEST_SAVING = 0.05  # of the peak


@dataclass(frozen=True)
class Explanation:
    """A recipe's estimate, with its breakdown and its sizing findings."""

    estimate: Estimate
    account: Account
    findings: list[Finding]
    in_backward: Estimate | None = None
    """The recipe with its update in backward, if that lowers the peak by enough to mention."""
    notes: tuple[str, ...] = ()
    """What the user should know of how the settings and `search.history` were read."""

    @property
    def speed_of_light_s(self) -> float:
        """The step time if the model's FLOPs ran at the devices' peak rate."""
        return speed_of_light_s(self.estimate.problem, self.estimate.recipe)

    def to_json(self) -> dict[str, Any]:
        """Return the document that `explain --json` prints."""
        problem, account = self.estimate.problem, self.account
        return {
            **self.estimate.to_json(),
            "parameters": problem.workload.stack.parameters,
            "memory_gib": _in_gib(account.fullest.memory_bytes),
            "context_gib": account.context_bytes / GIB,
            "memory_limit_gib": account.fullest.limit_bytes / GIB,
            "stages": [
                {
                    "layers": stage.layers,
                    "recomputed_layers": stage.recomputed_layers,
                    "device": stage.device,
                    "micro_batch_s": stage.micro_batch_s,
                    "memory_limit_gib": stage.limit_bytes / GIB,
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


def explain_settings(
    words: Sequence[str],
    command: Sequence[str] | None = None,
    config_dir: Path | None = None,
    log: Path | str | None = None,
) -> Explanation:
    """Return the explanation of the recipe in these settings, or in the user's command."""
    if command is None:
        request = load_request(words, config_dir=config_dir, one_recipe=True, reads_text=False)
    else:
        request = load_plan_requests(words, command, config_dir)[0]
    explanation = explain(request)
    notes = [*request.notes, *explanation.notes]
    if reason := why_not_exported(request, explanation.estimate.recipe):
        notes.append(f"This recipe has no export. {reason}")
    return replace(explanation, notes=tuple(notes))


def explain(request: Request) -> Explanation:
    """Return the explanation of the recipe that the request states.

    A field that it leaves open has the framework's default, whether or not that fits.
    """
    problem = request.problem
    notes: list[str] = []
    estimator = estimator_for(request, notes.append)
    recipe = _with_stages_asked_for(request, _stated_recipe(request), estimator)
    estimate = Estimate.of_recipe(problem, recipe, estimator)
    return Explanation(
        estimate=estimate,
        account=estimate.account,
        findings=findings_of(problem, recipe),
        in_backward=_if_smaller(with_step_in_backward(estimate, estimator), estimate),
        notes=tuple(notes),
    )


def _with_stages_asked_for(request: Request, recipe: Recipe, estimator: Estimator) -> Recipe:
    """Return the recipe with each of the stages' fields solved that the user has set to `auto`."""
    problem, axes = request.problem, request.axes
    choices = StageChoices(problem, axes, unasked=False, for_trials=problem.framework.built_in)
    if not choices.are_any_open or request.trainer.capabilities.edits_command:
        return recipe
    recipes = Recipes.of([recipe])
    ranking = Ranking(problem, recipes, estimator(problem, recipes), estimator=estimator)
    return solved_recipe(ranking, choices, request.search.likely_to_fit)


def _if_smaller(other: Estimate | None, estimate: Estimate) -> Estimate | None:
    """Return the other estimate if its peak is lower by enough to mention."""
    most_bytes = (1 - SMALLEST_SAVING) * estimate.prediction.peak_bytes
    return other if other and other.prediction.peak_bytes <= most_bytes else None


def _stated_recipe(request: Request) -> Recipe:
    """Return the simplest legal recipe with the stated values, or raise the first refusal."""
    problem = request.problem
    axes: Axes = {field: values or () for field, values in request.axes.items()}
    if problem.cluster.pools:  # which need a pipeline
        axes["pp"] = request.axes["pp"] or None
    for_export = not request.trainer.capabilities.runs_own_command
    errors = []
    for opened in (None, *OPENED_IN_TURN):
        if opened:
            axes[opened] = request.axes[opened] or None
        try:
            space = legal_space(problem, axes, for_export=for_export)
        except BadInput as error:
            errors.append(error)
        else:
            return min(space.recipes, key=problem.complexity)
    raise errors[0]


def _in_gib(sizes_bytes: dict[str, float]) -> dict[str, float]:
    return {name: size_bytes / GIB for name, size_bytes in sizes_bytes.items()}
