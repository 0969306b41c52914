"""Explain one recipe: where its memory and time go, and which sizing rules it breaks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from autotune.frameworks.legality import why_not_exported
from autotune.inputs.commands.explained import Explained, load_explained, split_off_log
from autotune.inputs.files import user_path
from autotune.inputs.logs.crash import read_crash
from autotune.inputs.logs.crash_device import as_the_log_shows
from autotune.planning.crash_estimator import CrashEstimator
from autotune.planning.diagnosis import Diagnosis, diagnose
from autotune.planning.estimate import Estimate
from autotune.planning.failed_allocation import disproves_fused_loss, failed_tensor
from autotune.planning.history import estimator_for
from autotune.planning.lossy import with_step_in_backward
from autotune.planning.ranking import Estimator, Ranking
from autotune.planning.smallest_edit import EditSearch, Fixes
from autotune.planning.stage_choices import StageChoices
from autotune.planning.stage_search import solved_recipe
from autotune.priors.account import Account, speed_of_light_s
from autotune.priors.columns import Recipes
from autotune.priors.findings import Finding, findings_of
from autotune.priors.uncertainty import SAFE
from autotune.schema.environment import EXPANDABLE_SEGMENTS
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, Recipe
from autotune.schema.request import Request
from autotune.schema.tabular import Tabular
from autotune.schema.units import GIB
from autotune.search.space import legal_space

# Where a stated field rules out the default of an earlier one, these are opened one by one.
OPENED_IN_TURN = ("sequence_parallel", "vpp", "zero", "recompute", "micro_batch")
SMALLEST_SAVING = 0.05  # of the peak
WHOLE_LOGITS = (
    "The failed request is the size of all the logits in fp32, so this run's loss was not chunked, "
    "as in older releases of TRL. It is estimated so."
)


@dataclass(frozen=True)
class Explanation(Tabular):
    """A recipe's estimate, with its breakdown and its sizing findings."""

    estimate: Estimate
    account: Account
    findings: list[Finding]
    in_backward: Estimate | None = None
    """The recipe with its update in backward, if that lowers the peak by enough to mention."""
    notes: tuple[str, ...] = ()
    """What the user should know of how the settings and `search.history` were read."""
    diagnosis: Diagnosis | None = None
    """Why the run crashed, if its log was given."""
    fixes: Fixes | None = None
    """The edits that make it fit, if it needs any."""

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
            "crash": self.diagnosis.to_json() if self.diagnosis else None,
            **(self.fixes or Fixes()).to_json(),
        }


def explain_settings(
    words: Sequence[str],
    command: Sequence[str] | None = None,
    config_dir: Path | None = None,
    log: Path | str | None = None,
) -> Explanation:
    """Return the explanation of the recipe in these settings, or in the user's command.

    With the `log` of its crash, or `-` for standard input, it also says why that came. A crash, or
    a command that does not safely fit, gets the smallest edit that does.
    """
    words, log = split_off_log(words, log)
    crash = None if log is None else read_crash(user_path(log))
    explained = load_explained(words, command, config_dir, crash)
    request = explained.request
    notes = list(request.notes)
    if crash:
        request = as_the_log_shows(request, crash, notes)
    estimator = estimator_for(request, notes.append)
    recipe = explained.recipe or _recipe_of(request, estimator)
    if explained.stack is None and (reason := why_not_exported(request, recipe)):
        notes.append(f"This recipe has no export. {reason}")
    explained = replace(explained, request=request)
    problem = request.problem
    tensor = failed_tensor(problem, recipe, crash) if crash else None
    if disproves_fused_loss(tensor, recipe):
        recipe = replace(recipe, fused_loss=False, loss_kernel=None)
        notes.append(WHOLE_LOGITS)

    explanation = _explanation(problem, recipe, estimator, notes)
    if crash:
        corrected = CrashEstimator.of(crash, problem, recipe, estimator)
        diagnosis = diagnose(crash, explained, explanation.estimate, tensor, corrected)
        return _with_diagnosis(explanation, explained, diagnosis, corrected)
    if explained.stack is None or explanation.estimate.prediction.fit_probability >= SAFE:
        return explanation
    fixes = EditSearch(explained, problem, recipe, estimator).fixes()
    return replace(explanation, fixes=fixes)


def explain(request: Request) -> Explanation:
    """Return the explanation of the recipe that the request states.

    A field that it leaves open has the framework's default, whether or not that fits.
    """
    notes: list[str] = []
    estimator = estimator_for(request, notes.append)
    return _explanation(request.problem, _recipe_of(request, estimator), estimator, notes)


def _explanation(
    problem: Problem, recipe: Recipe, estimator: Estimator, notes: list[str]
) -> Explanation:
    estimate = Estimate.of_recipe(problem, recipe, estimator)
    return Explanation(
        estimate=estimate,
        account=estimate.account,
        findings=findings_of(problem, recipe),
        in_backward=_if_smaller(with_step_in_backward(estimate, estimator), estimate),
        notes=tuple(notes),
    )


def _with_diagnosis(
    explanation: Explanation,
    explained: Explained,
    diagnosis: Diagnosis,
    corrected: CrashEstimator,
) -> Explanation:
    """Return the explanation with the cause of its crash, and the edits that it calls for."""
    problem, recipe = explanation.estimate.problem, explanation.estimate.recipe
    if not diagnosis.needs_edit:
        return replace(explanation, diagnosis=diagnosis)

    if not diagnosis.has_cure:
        corrected = corrected.knowing_it_does_not_fit()
    if diagnosis.allocator_setting and EXPANDABLE_SEGMENTS in diagnosis.allocator_setting:
        problem = replace(problem, framework=replace(problem.framework, expandable_segments=True))
    search = EditSearch(explained, problem, recipe, corrected)
    diagnosis = replace(diagnosis, correction=corrected.factor)
    return replace(explanation, diagnosis=diagnosis, fixes=search.fixes())


def _recipe_of(request: Request, estimator: Estimator) -> Recipe:
    return _with_stages_asked_for(request, _stated_recipe(request), estimator)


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
