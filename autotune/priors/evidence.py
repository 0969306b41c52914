"""What the published runs behind the fit cover, and how far off the prior is on such runs."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import yaml

from autotune.schema.attention_kernels import default_kernel
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, SIMPLEST, Recipe, as_typed
from autotune.schema.stages import STAGE_FIELDS

EVIDENCE_FILE = Path(__file__).with_name("evidence.yaml")
# A job of more devices than each of these is in another class of size.
SIZE_CLASSES = (64, 512, 4096)
MEMORY_ONLY_FIELDS = ("sharded_loading",)
# These only deal out the work that other settings choose. Published runs have uneven stages too.
UNJUDGED_FIELDS = (*MEMORY_ONLY_FIELDS, *STAGE_FIELDS)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The errors are standard deviations of log(measured / predicted) for a step's time.

    Each adds in quadrature to the profile's `time_error`.
    """

    measured_links_error: float
    """That of a step which does nothing but wait for links whose rate has been measured."""
    assumed_links_error: float
    """The same for PCIe or a network, where only a nominal rate is known."""
    launch_error: float
    """That of a step which does nothing but wait for the host."""
    experts_error: float
    """That of a model with experts, whose routing and kernels differ widely."""
    unseen_hardware_error: float
    """That of each of `hardware_of` a job which no run has."""
    unseen_technique_error: float
    """That of each of `techniques_of` a job which no run has."""
    seen: frozenset[str]
    """The hardware and the techniques that some timed run has."""


@cache
def shipped_evidence() -> Evidence:
    """Return the evidence that scripts/fit_priors.py wrote."""
    values = yaml.safe_load(EVIDENCE_FILE.read_text(encoding="utf-8"))
    return Evidence(**values | {"seen": frozenset(values["seen"])})


def hardware_of(problem: Problem) -> list[str]:
    """Return what a job runs on, in words. Each item is a special case of the one before."""
    cluster = problem.cluster
    hardware = ["a mixed cluster" if cluster.pools else cluster.device]
    if problem.model.experts:
        hardware.append(f"experts on {cluster.device}")
    return hardware


def techniques_of(problem: Problem, recipe: Recipe) -> list[str]:
    """Return, in words, the ways in which a run's work differs from the simplest training."""
    job, cluster = problem.job, problem.cluster
    if recipe.attention_kernel == default_kernel(problem.framework, cluster):
        recipe = replace(recipe, attention_kernel="flash")  # It is the same kernel, by its name.
    techniques = _chosen_settings(recipe)
    if recipe.precision == "fp32":
        techniques.append("precision=fp32")
    if job.adapter != "none":
        techniques.append(f"adapter={job.adapter}")
    if job.task != "lm":
        techniques.append(f"task={job.task}")
    if job.lengths:
        techniques.append("sequences that differ in length")
    if problem.model.experts and recipe.ep == 1 and cluster.devices > 1:
        techniques.append(f"experts on {cluster.device} without expert parallelism")
    for devices in SIZE_CLASSES:
        if cluster.devices > devices:
            techniques.append(f"more than {devices:,} devices")
    return techniques


def _chosen_settings(recipe: Recipe) -> list[str]:
    """Return the recipe's switches and named choices that bear on its time, as they are typed."""
    settings = []
    for field in RECIPE_FIELDS:
        value = getattr(recipe, field)
        if value == getattr(SIMPLEST, field) or field in UNJUDGED_FIELDS:
            continue
        # A size counts as its technique, whatever the number.
        is_named = isinstance(value, str | bool)
        settings.append(f"{field}={as_typed(value)}" if is_named else field)
    return settings
