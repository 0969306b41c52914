"""Before anything is started, a sweep lists its legal recipes and sees that one is worth trying."""

from pathlib import Path

import numpy as np

from autotune.frameworks.legality import check_recipe, check_trials_can_run, legal_values
from autotune.frameworks.native.limits import untrainable
from autotune.frameworks.transformers.settings import SWITCHES
from autotune.frameworks.transformers.trials import check_trainable_in_transformers
from autotune.frameworks.vocabulary import recipe_in_words, typed_in_words
from autotune.inputs.config.baseline import baseline_error
from autotune.inputs.machine import host
from autotune.planning.history import read_past
from autotune.planning.nothing_fits import explain_nothing_fits
from autotune.planning.ranker import Ranker
from autotune.planning.ranking import Ranking
from autotune.planning.set_apart import left_out_techniques, rank_each_speed_group
from autotune.planning.switches import prior_with_switches, with_implied_fields
from autotune.priors.columns import Recipes
from autotune.priors.uncertainty import SAFE
from autotune.rules.jobs import check_job
from autotune.schema.errors import BadInput, NothingFits
from autotune.schema.lossy_choices import lossy_settings
from autotune.schema.observer import Observer
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, FP8_SCALINGS, LOSSY_FIELDS, Axes, Choice, Recipe
from autotune.schema.request import Request
from autotune.schema.units import format_bytes
from autotune.search.candidates import Candidates
from autotune.search.history import History
from autotune.search.prior import Prior
from autotune.search.space import MAX_RECIPES
from autotune.search.surrogate import Surrogate

FORMAT_FIELDS = ("precision", "scaling", "bf16_last_layers", "master_weights", "grad_dtype")
WORTH_A_NOTE = 0.1  # the gain in speed of a recipe that trials cannot run

ModelRecipes = tuple[Problem, Recipes]
"""One model's problem, with the recipes that may be tried for it."""


def find_candidates(
    request: Request, observer: Observer, own_table: Path | None = None
) -> Candidates:
    """Return every recipe that trials can run, with what is expected of it.

    `own_table` is the sweep's own run table, which must not count as history. Raise NothingFits if
    no recipe is worth a trial.
    """
    ranker = Ranker.for_sweep(request)
    _note_stand_in(request, observer)
    if request.cases:
        spaces = _listed_spaces(request, observer)
    else:
        spaces = _legal_spaces(request, observer, ranker)
    if request.baseline is not None:
        spaces[0] = _with_baseline(request, spaces[0], request.baseline, ranker)

    prior = _prior_of(request, spaces)
    peaks_are_processes = ranker.own_command and request.problem.cluster.platform == "cpu"
    if peaks_are_processes:
        prior = prior.with_overhead(_process_overhead_bytes(request))
    surrogate = _with_history(request, prior, spaces, observer, own_table)
    candidates = Candidates(spaces, surrogate, request.baseline, _estimated_switches(request))

    if ranker.own_command:
        _note_unchecked_choices(request, spaces[0][1], "your script", observer)
    elif beyond := untrainable(request.problem):
        subject = f"{' or '.join(beyond)}, which the built-in trainer lacks"
        _note_unchecked_choices(request, spaces[0][1], subject, observer)
    _note_many_formats(request, candidates, observer)
    # The user knows better than the prior whether their own recipes fit.
    if request.baseline is None and not request.cases and not count_fitting(request, candidates):
        if peaks_are_processes:
            raise NothingFits(_explain_process_too_large(request))
        raise NothingFits(explain_nothing_fits(request, ranker))
    return candidates


def count_fitting(request: Request, candidates: Candidates) -> int:
    """Return how many of the candidates are predicted to fit."""
    fit_probability = candidates.surrogate.forecast().fit_probability
    return int(np.sum(fit_probability >= request.search.likely_to_fit))


def _prior_of(request: Request, spaces: list[ModelRecipes]) -> Prior:
    if request.setup and request.setup.settings:
        [(problem, recipes)] = spaces
        return prior_with_switches(problem, request.setup, recipes)
    return Prior.joined(
        [Prior.of(problem, recipes, request.model_axes) for problem, recipes in spaces]
    )


def _estimated_switches(request: Request) -> set[tuple[str, Choice]]:
    """Return the field and the value of each searched switch whose effect the prior estimates."""
    if not (request.setup and request.setup.settings):
        return set()
    return {
        (EXTRA_PREFIX + name, value)
        for name, values in request.extra_axes.items()
        for value in values
        if _is_estimated(name, value)
    }


def _is_estimated(switch: str, value: Choice) -> bool:
    """Return whether the prior has this value of a switch of the Trainer, and not just its like."""
    if switch == "optim":
        return "adamw" in str(value)
    if switch == "attn_implementation":
        return value in ("eager", "sdpa")
    return switch in SWITCHES


def _process_overhead_bytes(request: Request) -> int:
    """Return what a command's process holds on a CPU, beside the tensors that the prior counts."""
    before_training_bytes = request.setup.resident_bytes if request.setup else 0
    weight_bytes = 4 * request.problem.model.parameters
    return max(host.RANK_RUNTIME_BYTES, before_training_bytes - weight_bytes)


def _with_own_precision(request: Request, ranking: Ranking, ranker: Ranker) -> Recipes:
    """Return the ranked recipes, and those in the baseline's precision if the axes lack it."""
    baseline, recipes = request.baseline, ranking.recipes
    if baseline is None or baseline.precision in recipes.values_of("precision"):
        return recipes
    own_format: Axes = {field: (getattr(baseline, field),) for field in FORMAT_FIELDS}
    try:
        others = ranker.rank(
            ranking.problem, request.axes | own_format, request.search.likely_to_fit
        )
    except BadInput:  # The baseline's own check says why.
        return recipes
    return Recipes.joined([recipes, others.recipes])


def _legal_spaces(request: Request, observer: Observer, ranker: Ranker) -> list[ModelRecipes]:
    """Return each model's legal recipes. Any model but the first, the baseline's, may drop out."""
    spaces: list[ModelRecipes] = []
    notes = list(request.notes)
    extras = request.extras
    for problem in request.problems:
        try:
            check_job(problem)
            if ranker.for_trials:
                check_trials_can_run(problem)
            ranking = rank_each_speed_group(request, problem, ranker)
        except BadInput as error:
            if not spaces:
                raise
            notes.append(f"Left out: {request.shape_label(problem.model)}. {error}")
            continue
        if len(ranking.recipes) * len(extras) > MAX_RECIPES:
            raise BadInput(
                f"With recipe.extra, the axes give over {MAX_RECIPES:,} recipes. Pin some fields."
            )
        recipes = _with_own_precision(request, ranking, ranker).times(extras)
        if request.setup and request.setup.settings:
            recipes = with_implied_fields(problem, request.setup.settings, recipes)
        spaces.append((problem, recipes))
        notes += ranking.notes
        if ranker.for_trials and problem == request.problem:
            notes += _faster_than_trials(request, ranking)
        if request.is_native:
            notes += _scalings_left_out(ranking, request.axes)
    for note in dict.fromkeys(notes):
        observer.note(note)
    return spaces


def _faster_than_trials(request: Request, ranking: Ranking) -> list[str]:
    """Return a note if a plan recommends a clearly faster recipe, which trials cannot run."""
    problem = request.problem
    if left_out_techniques(request):  # The ranking then has speeds that do not compare.
        return []
    if problem.cluster.platform == "cpu":  # there, the prior is too rough for that to be news
        return []
    try:
        planned = Ranker.for_plan(request).rank(problem, request.axes, request.search.likely_to_fit)
    except BadInput:  # Trials can run some recipes that have no export.
        return []
    ours, theirs = ranking.fastest_first(SAFE), planned.fastest_first(SAFE)
    if not len(ours) or not len(theirs):
        return []
    gain = ranking.estimates.step_time_s[ours[0]] / planned.estimates.step_time_s[theirs[0]] - 1
    if gain < WORTH_A_NOTE:
        return []
    recipe = planned.recipes[theirs[0]]
    try:
        check_recipe(problem, recipe, for_trials=True)
    except BadInput as error:
        label = recipe_in_words(problem, recipe)
        return [f"`autotune plan` recommends {label}, and predicts it {gain:.0%} faster. {error}"]
    return []


def _scalings_left_out(ranking: Ranking, axes: Axes) -> list[str]:
    """Return a note on the fp8 scalings that are illegal here, if there are any.

    `auto` passes over what is illegal in silence, but a user who asked for fp8 expects them all.
    """
    recipes = ranking.recipes
    missing = [scaling for scaling in FP8_SCALINGS if scaling not in recipes.values_of("scaling")]
    if not missing or axes["scaling"] is not None:
        return []
    fp8_rows = recipes.rows_with({"precision": "fp8"})
    if not len(fp8_rows):
        return []
    legal = legal_values(ranking.problem, "scaling", recipes[fp8_rows[0]].values, for_trials=True)
    return [f"Left out: {legal.refusal('scaling', *missing)}"]


def _listed_spaces(request: Request, observer: Observer) -> list[ModelRecipes]:
    """Return the recipes of the request's cases, by model. Raise BadInput if one is illegal."""
    for note in request.notes:
        observer.note(note)
    spaces = []
    for problem in request.problems:
        cases = [case for case in request.cases if case.model == problem.model]
        for case in cases:
            try:
                check_recipe(problem, case.recipe, for_trials=True)
            except BadInput as error:
                raise BadInput(f"In cases.{case.name}: {error}") from error
        if cases:
            distinct = dict.fromkeys(case.recipe for case in cases)
            spaces.append((problem, Recipes.of(list(distinct))))
    return spaces


def _with_baseline(
    request: Request, space: ModelRecipes, baseline: Recipe, ranker: Ranker
) -> ModelRecipes:
    """Return the first model's recipes with the user's own among them, on the axes or not."""
    problem, recipes = space
    if problem != request.problem:
        raise BadInput(
            "baseline= needs a case of the sweep's own model, and every case has another."
        )
    try:
        check_recipe(problem, baseline, for_trials=ranker.for_trials)
    except BadInput as error:
        raise baseline_error(error) from error
    if len(recipes.rows_with(baseline.values)):
        return space
    return problem, Recipes.joined([recipes, Recipes.of([baseline])])


def _with_history(
    request: Request,
    prior: Prior,
    spaces: list[ModelRecipes],
    observer: Observer,
    own_table: Path | None,
) -> Surrogate:
    """Return the surrogate that starts from the prior and from the runs in `search.history`."""
    past = read_past(
        request.problem,
        request.search.history,
        observer.note,
        baseline=request.baseline,
        model_axes=request.model_axes,
        own_table=own_table,
        extra_axes=request.extra_axes,
    )
    return History([problem for problem, _ in spaces], past).surrogate_for(prior)


def _note_stand_in(request: Request, observer: Observer) -> None:
    if request.stand_in:
        name = request.problem.framework.name
        observer.note(
            f"The built-in trainer stands in for {name}, so only what both can run is searched, "
            f"and the figures are projected. trainer=command measures {name} itself."
        )
    if request.stand_in and request.problem.framework.target == "transformers":
        try:
            check_trainable_in_transformers(request.problem)
        except BadInput as error:
            observer.note(f"Its own Trainer cannot run these trials. {error}")


def _note_unchecked_choices(
    request: Request, recipes: Recipes, subject: str, observer: Observer
) -> None:
    baseline, problem = request.baseline, request.problem
    rows, _ = recipes.distinct(("technique", *LOSSY_FIELDS))
    own = set(lossy_settings(baseline, problem) if baseline else ())
    lossy = sorted(
        {choice for row in rows for choice in lossy_settings(recipes[row], problem)} - own
    )
    if lossy:
        choices = ", ".join(typed_in_words(request.problem, choice) for choice in lossy)
        observer.note(
            f"No quality gate runs on {subject}, so check what it learns with: {choices}."
        )


def _note_many_formats(request: Request, candidates: Candidates, observer: Observer) -> None:
    search = request.search
    if search.sampler != "belief":  # only this sampler gives each emulated format a trial
        return
    formats = len(candidates.emulated)
    if formats > 1 and 2 * formats > search.trials:
        observer.note(
            f"Each of {formats} emulated formats takes one of search.trials={search.trials}, "
            "leaving few for layouts."
        )


def _explain_process_too_large(request: Request) -> str:
    return (
        f"No recipe is predicted to fit in {format_bytes(request.problem.cluster.memory_bytes)}. "
        "On a CPU, a command's peak is its whole process, with about "
        f"{format_bytes(host.RANK_RUNTIME_BYTES)} for Python and torch. Raise cluster.memory."
    )
