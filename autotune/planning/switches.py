"""Estimate what the Hugging Face Trainer's switches do, such as packing or a fused optimizer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from autotune.frameworks.legality import legal_values
from autotune.frameworks.transformers.attention import kernel_of
from autotune.frameworks.transformers.settings import UNFUSED_ADAMW, implied_fields, switches_of
from autotune.priors.columns import Recipes
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.job import Job
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, Extra, Recipe
from autotune.schema.reports import Settings, Setup
from autotune.search.prior import Prior

Switches = Mapping[str, Choice]


def with_implied_fields(problem: Problem, settings: Settings, recipes: Iterable[Recipe]) -> Recipes:
    """Return the recipes with the fields that their switches decide.

    A recipe is left out if it changes a switch that can have no effect in it.
    """
    kept = []
    for recipe in recipes:
        switches = switches_of(settings, recipe)
        if not _changes_an_idle_switch(problem, settings, recipe, switches):
            kernel = {"attention_kernel": _attention_kernel(problem, recipe)}
            kept.append(Recipe.of(recipe.values | implied_fields(switches) | kernel))
    return Recipes.of(list(dict.fromkeys(kept)))


def prior_with_switches(problem: Problem, setup: Setup, recipes: Recipes) -> Prior:
    """Return the prior of recipes for a Trainer that was set up like this."""
    rows_by_extra: dict[Extra, list[int]] = defaultdict(list)
    for row, recipe in enumerate(recipes):
        rows_by_extra[recipe.extra].append(row)
    groups = [np.array(rows, np.intp) for rows in rows_by_extra.values()]
    joined = Prior.joined([_prior_of_group(problem, setup, recipes.take(rows)) for rows in groups])
    return replace(joined.take(np.argsort(np.concatenate(groups))), grid=recipes)


def _attention_kernel(problem: Problem, recipe: Recipe) -> str:
    """Return the recipe's own kernel, or the one that its switch names if the rules allow that."""
    switches = dict(recipe.extra)
    if "attn_implementation" not in switches:
        return recipe.attention_kernel
    kernel = kernel_of(switches["attn_implementation"])
    if kernel not in NAMED_KERNELS:
        return kernel
    is_legal = legal_values(problem, "attention_kernel", recipe.values).allows(kernel)
    return kernel if is_legal and recipe.precision != "fp32" else "flash"


def _changes_an_idle_switch(
    problem: Problem, settings: Settings, recipe: Recipe, switches: Switches
) -> bool:
    accumulates_shards = recipe.zero > 1 and problem.accumulation_steps(recipe) > 1
    if switches["sync_each_batch"] != settings.sync_each_batch and not accumulates_shards:
        return True
    is_padded = recipe.micro_batch > 1 and not switches["packing"]
    return switches["padding_free"] != settings.padding_free and not is_padded


def _prior_of_group(problem: Problem, setup: Setup, recipes: Recipes) -> Prior:
    """Return the prior of recipes that all have the same switches."""
    assert setup.settings is not None, "only for the Trainer"
    switches = switches_of(setup.settings, recipes[0])
    framework = replace(
        problem.framework,
        fused_optimizer=switches["optim"] != UNFUSED_ADAMW,
        fused_elementwise=bool(switches["use_liger_kernel"]),
    )
    problem = replace(problem, framework=framework)
    job = problem.job
    if job.group_by_length and not switches["group_by_length"]:
        job = replace(job, group_by_length=False)
        problem = replace(problem, job=job)
    if switches["packing"] and job.padded:
        row_length = max(job.seq_len, setup.arguments.get("max_length") or 0)
        problem = replace(problem, job=replace(job, packing=True, seq_len=row_length))
    if "sync_each_batch" in dict(recipes[0].extra):  # as in a sweep of an earlier release
        syncs = bool(switches["sync_each_batch"])
        recipes = Recipes.of([replace(recipe, sync_each_batch=syncs) for recipe in recipes])
    prior = Prior.of(problem, recipes)

    speed = prior.speed
    if problem.job.padded and (switches["padding_free"] or switches["group_by_length"]):
        # The worst batch is as large as before, so only the speed changes.
        speed = Prior.of(replace(problem, job=_without_padding(job)), recipes).speed
    if int(switches["dataloader_num_workers"] or 0) > setup.settings.dataloader_num_workers:
        speed = speed / (1 - setup.data_wait_share)
    return replace(prior, speed=speed)


def _without_padding(job: Job) -> Job:
    assert job.lengths is not None
    return replace(job, lengths=None, seq_len=max(1, round(job.lengths.mean)))
