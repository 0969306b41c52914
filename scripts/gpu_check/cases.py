"""This module lists the cases, and says which of them this machine cannot run."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from autotune.frameworks.legality import check_recipe
from autotune.rules.fields.attention import why_missing, why_unsuited
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.model import Model
from autotune.schema.recipe import LOW_PRECISIONS
from autotune.schema.units import format_bytes
from gpu_check import sizing
from gpu_check.records import Case

SHARDED_DEVICES = 8


def all_cases(cluster: Cluster) -> list[Case]:
    """Return the cases with the most informative first, since the time may run out."""
    dense = sizing.dense_models(cluster)
    baseline = sizing.largest_run(cluster, dense)
    sharded = sizing.with_recipe(sizing.on_devices(baseline, SHARDED_DEVICES), zero=3)
    in_transformers = sizing.in_framework(baseline, "transformers")

    def trial(name: str, **fields: Any) -> Case:
        return Case(name=name, work="trial", run=sizing.with_recipe(baseline, **fields))

    def resized_trial(name: str, models: list[Model], **fields: Any) -> Case:
        return Case(name=name, work="trial", run=sizing.largest_run(cluster, models, **fields))

    cases = [
        trial("plain"),
        Case(name="oom", work="trial", run=sizing.overflowing_run(baseline), expected="oom"),
        Case(name="after-oom", work="trial", run=baseline, repeats="plain"),
        Case(name="slice", work="slice", run=baseline),
        Case(name="trace", work="trace", run=baseline),
        Case(name="calibration", work="calibration", run=baseline),
        Case(name="after-full-cache", work="trial_on_full_cache", run=baseline, repeats="plain"),
        Case(name="kernels", work="kernels", run=baseline),
        trial("compile", compile=True),
        trial("fp8-compile", precision="fp8", scaling="tensorwise", compile=True),
        trial("low-memory", zero=3, recompute="selective", fused_loss=True),
        resized_trial("offload-optimizer", dense, offload="optimizer"),
        resized_trial("offload-all", dense, offload="activations+parameters", recompute="full"),
        resized_trial("experts", sizing.expert_models(cluster)),
        resized_trial("windows", sizing.windowed_models(cluster)),
        Case(name="qlora", work="trial", run=sizing.with_job(baseline, adapter="qlora")),
        Case(name="sharded-slice", work="slice", run=sharded),
        Case(name="transformers", work="transformers", run=in_transformers),
        *(trial(f"attention-{name}", attention_kernel=name) for name in NAMED_KERNELS),
        trial("fp8-rowwise", precision="fp8", scaling="rowwise"),
        trial("fp8-blockwise", precision="fp8", scaling="blockwise"),
        trial("mxfp8-compile", precision="mxfp8", compile=True),
        trial("nvfp4", precision="nvfp4"),
    ]
    return [replace(case, skipped_because=_why_skipped(case)) for case in cases]


def _why_skipped(case: Case) -> str | None:
    """Return why this machine cannot run the case, or None if it can."""
    problem, recipe = case.run.problem, case.run.recipe
    cluster = problem.cluster
    if cluster.emulates(recipe.precision, recipe.scaling):
        return f"torch has no {recipe.format_name} kernels for {cluster.device}"
    has_gpu_kernels = recipe.compile or recipe.attention_kernel in NAMED_KERNELS
    needs_gpu = has_gpu_kernels or case.work in ("trial_on_full_cache", "kernels")
    if needs_gpu and cluster.platform == "cpu":
        return "it is for a GPU"
    kernel = recipe.attention_kernel
    if kernel in NAMED_KERNELS:
        refusal = why_unsuited(problem, kernel) or why_missing(problem, kernel)
        if refusal:
            return f"there are no {kernel} kernels here: {refusal}"
    if case.work == "kernels" and not set(LOW_PRECISIONS) & set(cluster.formats):
        return f"torch has no kernels under 16 bits for {cluster.device}"
    for package in _packages_needed(case):
        if find_spec(package) is None:
            return f"{package} is not installed"
    try:
        check_recipe(problem, recipe, for_trials=problem.framework.built_in)
    except BadInput as error:
        return str(error)
    return _why_it_does_not_fit(case)


def _packages_needed(case: Case) -> list[str]:
    needs = {
        "torchao": case.run.recipe.precision in LOW_PRECISIONS or case.work == "kernels",
        "triton": case.run.recipe.compile or case.run.recipe.attention_kernel == "flex",
        "transformers": case.work == "transformers",
    }
    return [package for package, is_needed in needs.items() if is_needed]


def _why_it_does_not_fit(case: Case) -> str | None:
    if not sizing.fits_host(case.run):
        return "the host has too little memory to offload to"
    if case.expected == "ok" and sizing.prediction_of(case.run).fit_probability < 0.5:
        memory = format_bytes(case.run.problem.cluster.memory_bytes)
        return f"it is predicted not to fit in {memory}"
    return None
