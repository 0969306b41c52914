"""All that can be known before Ray starts: the legal recipes, whether any fits, and whether the devices are here."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from autotune.frameworks.legality import check_recipe, legal_values
from autotune.frameworks.native.limits import check_trainable
from autotune.inputs.config.baseline import baseline_error
from autotune.inputs.machine import host
from autotune.planning.history import read_past
from autotune.planning.nothing_fits import explain_nothing_fits
from autotune.planning.ranking import Ranking, rank
from autotune.priors.columns import Recipes
from autotune.rules.jobs import check_job
from autotune.schema.errors import BadInput, NothingFits
from autotune.schema.observer import Observer
from autotune.schema.outcome import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import FP8_SCALINGS, LOSSY_FIELDS, SIMPLEST, Axes, Recipe
from autotune.schema.request import Request
from autotune.schema.units import format_bytes
from autotune.search.candidates import Candidates
from autotune.search.history import History
from autotune.search.prior import Prior
from autotune.search.space import MOST_RECIPES
from autotune.search.surrogate import Surrogate

DEADLINE_BASE_S = 300  # for building the model and its process groups
DEADLINE_BASE_OF_A_COMMAND_S = 1200  # it may also build its kernels and index its data
DEADLINE_TO_COMPILE_S = 300
DEADLINE_PER_PREDICTED_S = 20


def find_candidates(
    request: Request, observer: Observer, own_table: Path | None = None
) -> Candidates:
    """Every recipe that trials can run, with what is expected of it. Raises NothingFits if none is worth a trial."""
    problem, search = request.problem, request.search
    if request.stand_in:
        observer.note(
            f"The built-in trainer stands in for {problem.framework.name}, so only what both can run is searched, and "
            f"the figures are projected. trainer=command measures {problem.framework.name} itself."
        )
    spaces = (
        _listed_spaces(request, observer) if request.cases else _legal_spaces(request, observer)
    )
    if request.baseline is not None:
        if spaces[0][0] != problem:
            raise BadInput(
                "baseline= needs a case of the sweep's own model, and every case has another."
            )
        spaces[0] = problem, _with_baseline(request, spaces[0][1], request.baseline)

    prior = Prior.joined([Prior.of(each, recipes, request.model_axes) for each, recipes in spaces])
    if whole_processes := request.trainer.is_command and problem.cluster.platform == "cpu":
        prior = prior.with_overhead(host.RANK_RUNTIME_BYTES)
    past = read_past(
        problem,
        search.history,
        observer.note,
        model_axes=request.model_axes,
        own_table=own_table,
        extra_axes=request.extra_axes,
    )
    belief = (
        History([each for each, _ in spaces], prior.grid, past).belief(prior)
        if past
        else Surrogate(prior)
    )
    candidates = Candidates(spaces, belief, request.baseline)
    if request.trainer.is_command and (lossy := _lossy_choices(spaces[0][1])):
        observer.note(
            f"No quality gate runs on your script, so check what it learns with: {', '.join(lossy)}."
        )
    if (
        search.sampler == "belief"
        and 2 * (formats := len(candidates.emulated)) > search.trials
        and formats > 1
    ):
        observer.note(
            f"Each of {formats} emulated formats takes one of search.trials={search.trials}, leaving few for layouts."
        )
    # The user knows better than the prior whether their own recipes fit.
    if request.baseline is None and not request.cases and not count_fitting(request, candidates):
        if whole_processes:
            raise NothingFits(
                f"No recipe is predicted to fit in {format_bytes(problem.cluster.memory_bytes)}. On a CPU, a command's "
                f"peak is its whole process, with about {format_bytes(host.RANK_RUNTIME_BYTES)} for Python and "
                "torch. Raise cluster.memory."
            )
        raise NothingFits(explain_nothing_fits(request, for_trials=not request.trainer.is_command))
    return candidates


def _lossy_choices(recipes: Recipes) -> list[str]:
    rows, _ = recipes.distinct(LOSSY_FIELDS)
    return sorted({choice for row in rows for choice in recipes[row].lossy_choices})


def _legal_spaces(request: Request, observer: Observer) -> list[tuple[Problem, Recipes]]:
    """The first model is the baseline's, so only the others can be left out."""
    spaces: list[tuple[Problem, Recipes]] = []
    notes, built_in = list(request.notes), not request.trainer.is_command
    for problem in request.problems:
        try:
            check_job(problem)
            if built_in:
                check_trainable(problem)
            ranking = rank(
                problem,
                request.axes,
                request.search.likely_to_fit,
                for_trials=built_in,
                own_command=not built_in,
            )
        except BadInput as error:
            if not spaces:
                raise
            notes.append(f"Left out: {request.shape_label(problem.model)}. {error}")
        else:
            if len(ranking.recipes) * len(extras := request.extras) > MOST_RECIPES:
                raise BadInput(
                    f"With recipe.extra, the axes give over {MOST_RECIPES:,} recipes. Pin some fields."
                )
            spaces.append((problem, ranking.recipes.times(extras)))
            notes += [
                *ranking.notes,
                *(_scalings_left_out(ranking, request.axes) if request.is_native else ()),
            ]
    for note in dict.fromkeys(notes):
        observer.note(note)
    return spaces


def _scalings_left_out(ranking: Ranking, axes: Axes) -> Iterator[str]:
    """`auto` passes over what is illegal in silence, but a user who asked for fp8 expects each of its scalings."""
    recipes = ranking.recipes
    missing = [scaling for scaling in FP8_SCALINGS if scaling not in recipes.values_of("scaling")]
    for row in (
        recipes.rows_with({"precision": "fp8"})[:1] if missing and axes["scaling"] is None else ()
    ):
        legal = legal_values(ranking.problem, "scaling", recipes[row].values, for_trials=True)
        yield f"Left out: {legal.refusal('scaling', *missing)}"


def _listed_spaces(request: Request, observer: Observer) -> list[tuple[Problem, Recipes]]:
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
            spaces.append((problem, Recipes.of(list(dict.fromkeys(case.recipe for case in cases)))))
    return spaces


def _with_baseline(request: Request, recipes: Recipes, baseline: Recipe) -> Recipes:
    try:
        check_recipe(request.problem, baseline, for_trials=not request.trainer.is_command)
    except BadInput as error:
        raise baseline_error(error) from error
    return (
        recipes
        if len(recipes.rows_with(baseline.values))
        else Recipes.joined([recipes, Recipes.of([baseline])])
    )


def count_fitting(request: Request, candidates: Candidates) -> int:
    return int(np.sum(candidates.belief.forecast().fit_probability >= request.search.likely_to_fit))


def check_disk(request: Request) -> None:
    folder = request.problem.cluster.disk_path
    if (
        folder
        and request.ray.address is None
        and not (Path(folder).is_dir() and os.access(folder, os.W_OK))
    ):
        raise BadInput(
            f"cluster.disk_path={folder} is not a folder that can be written. Name one, or leave it out."
        )


def worker_group_limit(request: Request) -> int:
    """The most trials that may run at once. Raises BadInput if this machine cannot run even one."""
    wanted = request.search.concurrency or request.search.trials
    if request.ray.address is not None:
        return wanted  # the pool takes what that cluster has free
    cluster = request.problem.cluster
    check_disk(request)
    if cluster.platform == "cpu":
        if cluster.devices > (most := host.cpu_ranks_with_memory(0)):
            raise BadInput(
                f"cluster.devices={cluster.devices} needs a process for each, and this machine has the memory for "
                f"{most}. Lower it, or use ray.address= for a Ray cluster."
            )
        # One gang always runs, on shared cores if need be.
        ranks = min(host.cpu_cores(), host.cpu_ranks_with_memory(cluster.memory_bytes))
        return min(wanted, max(1, ranks // cluster.devices))
    gpus = host.gpus_of_kind(cluster)
    if gpus < cluster.devices:
        raise BadInput(
            f"This needs cluster.devices={cluster.devices} of cluster.device={cluster.device}, and torch sees "
            f"{host.gpus_in_words()} here. Use cluster=local for this machine, or ray.address= for a Ray cluster "
            "that has them. A sweep can do with fewer: trainer=slice needs one, and trainer=trace none."
        )
    return min(wanted, gpus // cluster.devices)


def deadline_s(request: Request, prediction: Prediction, recipe: Recipe = SIMPLEST) -> float:
    predicted_s = request.trainer.steps * prediction.step_time_s
    compilations = recipe.compile * recipe.pp + recipe.optimizer.endswith(
        "8bit"
    )  # stages compile one after another
    base_s = DEADLINE_BASE_OF_A_COMMAND_S if request.trainer.is_command else DEADLINE_BASE_S
    start_s = base_s + DEADLINE_TO_COMPILE_S * compilations
    return request.trainer.timeout_s or start_s + DEADLINE_PER_PREDICTED_S * predicted_s
