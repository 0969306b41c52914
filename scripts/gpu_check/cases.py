"""What is checked, and which of it this machine cannot run."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from autotune.frameworks.legality import check_recipe
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.recipe import LOW_PRECISIONS
from autotune.schema.units import format_bytes
from gpu_check import sizing
from gpu_check.records import Case

SHARDED_DEVICES = 8


def all_cases(cluster: Cluster) -> list[Case]:
    """Return the cases with the most telling first, since the time may run out."""
    plain = sizing.largest_run(cluster, sizing.dense_models(cluster))
    sharded = sizing.with_recipe(sizing.on_devices(plain, SHARDED_DEVICES), zero=3)

    def trial(name: str, **fields: Any) -> Case:
        return Case(name=name, work="trial", run=sizing.with_recipe(plain, **fields))

    def offloading(name: str, **fields: Any) -> Case:
        return Case(
            name=name,
            work="trial",
            run=sizing.largest_run(cluster, sizing.dense_models(cluster), **fields),
        )

    cases = [
        trial("plain"),
        Case(name="oom", work="trial", run=sizing.overflowing_run(plain), expected="oom"),
        Case(name="after-oom", work="trial", run=plain, repeats="plain"),
        Case(name="slice", work="slice", run=plain),
        Case(name="trace", work="trace", run=plain),
        Case(name="calibration", work="calibration", run=plain),
        Case(name="after-full-cache", work="trial_on_full_cache", run=plain, repeats="plain"),
        Case(name="kernels", work="kernels", run=plain),
        trial("compile", compile=True),
        trial("fp8-compile", precision="fp8", scaling="tensorwise", compile=True),
        trial("low-memory", zero=3, recompute="selective", fused_loss=True),
        offloading("offload-optimizer", offload="optimizer"),
        offloading("offload-all", offload="activations+parameters", recompute="full"),
        Case(
            name="experts",
            work="trial",
            run=sizing.largest_run(cluster, sizing.expert_models(cluster)),
        ),
        Case(
            name="windows",
            work="trial",
            run=sizing.largest_run(cluster, sizing.windowed_models(cluster)),
        ),
        Case(name="qlora", work="trial", run=sizing.with_job(plain, adapter="qlora")),
        Case(name="sharded-slice", work="slice", run=sharded),
        Case(
            name="transformers", work="transformers", run=sizing.in_framework(plain, "transformers")
        ),
        trial("fp8-rowwise", precision="fp8", scaling="rowwise"),
        trial("fp8-blockwise", precision="fp8", scaling="blockwise"),
        trial("mxfp8-compile", precision="mxfp8", compile=True),
        trial("nvfp4", precision="nvfp4"),
    ]
    return [replace(case, skipped_because=_why_skipped(case)) for case in cases]


def _why_skipped(case: Case) -> str | None:
    problem, recipe, cluster = case.run.problem, case.run.recipe, case.run.problem.cluster
    if cluster.emulates(recipe.precision, recipe.scaling):
        return f"torch has no {recipe.format_name} kernels for {cluster.device}"
    if cluster.platform == "cpu" and (
        recipe.compile or case.work in ("trial_on_full_cache", "kernels")
    ):
        return "it is for a GPU"
    if case.work == "kernels" and not set(LOW_PRECISIONS) & set(cluster.formats):
        return f"torch has no kernels under 16 bits for {cluster.device}"
    for package in _packages_needed(case):
        if find_spec(package) is None:
            return f"{package} is not installed"
    try:
        check_recipe(problem, recipe, for_trials=problem.framework.built_in)
    except BadInput as error:
        return str(error)
    return _lack_of_room(case)


def _packages_needed(case: Case) -> list[str]:
    needs = {
        "torchao": case.run.recipe.precision in LOW_PRECISIONS or case.work == "kernels",
        "triton": case.run.recipe.compile,
        "transformers": case.work == "transformers",
    }
    return [package for package, is_needed in needs.items() if is_needed]


def _lack_of_room(case: Case) -> str | None:
    if not sizing.host_has_room(case.run):
        return "the host has too little memory to offload to"
    if case.expected == "ok" and sizing.prediction_of(case.run).fit_probability < 0.5:
        return (
            f"it is predicted not to fit in {format_bytes(case.run.problem.cluster.memory_bytes)}"
        )
    return None
