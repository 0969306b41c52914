"""Assemble a `Request` from the sections of a composed config, and check that they agree."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from autotune.inputs.config.attention_packages import attention_kernel_notes, with_installed_kernels
from autotune.inputs.config.axes import AUTO, ExtraAxes, as_list, build_axes, build_extra_axes
from autotune.inputs.config.baseline import build_baseline, derive_global_batch
from autotune.inputs.config.cases import build_cases
from autotune.inputs.config.cluster_checks import (
    assumed_rates_note,
    check_ranges,
    check_required_keys,
)
from autotune.inputs.config.cluster_pools import build_mixed
from autotune.inputs.config.clusters import build_cluster, is_local, stated_keys
from autotune.inputs.config.command import (
    check_on_off_fields,
    command_warnings,
    fields_passed_on,
    narrow_axes,
)
from autotune.inputs.config.compose import Composed
from autotune.inputs.config.earlier_clusters import with_fitted_pcie
from autotune.inputs.config.jobs import build_job
from autotune.inputs.config.kept import split_kept
from autotune.inputs.config.kernel_packages import kernel_package_notes
from autotune.inputs.config.keys import POOL_PREFIX, Config
from autotune.inputs.config.launcher import build_launcher, queue_cluster_section
from autotune.inputs.config.megatron_kernel import settle_megatron_kernel
from autotune.inputs.config.models import build_models, listed_fields
from autotune.inputs.config.plugins import with_needed_precisions, with_plugins
from autotune.inputs.config.presets import Presets
from autotune.inputs.config.profiles import runs_transformers_code
from autotune.inputs.config.search import build_search
from autotune.inputs.config.trainers import (
    framework_for,
    stand_in_for,
    with_its_trainer,
    with_own_allocator,
)
from autotune.inputs.config.typed import build, convert, require_keys
from autotune.inputs.huggingface.notes import notes_on_profile
from autotune.inputs.machine.local import NodeFinder
from autotune.inputs.machine.rate_cache import read_cached_rates, states_a_rate
from autotune.rules.jobs import check_job
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.gate import GateSettings
from autotune.schema.job import Job
from autotune.schema.launcher import LauncherSettings
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, RECIPE_FIELDS, Axes, Recipe
from autotune.schema.request import Case, PlanSettings, RaySettings, Request, SearchSettings
from autotune.schema.template import Template
from autotune.schema.text import read_training_text
from autotune.schema.trainer import FULL_ENTRY, TrainerSettings


class _RatedCluster(NamedTuple):
    """A cluster with whatever calibrated rates there are for it."""

    cluster: Cluster
    awaits_calibration: bool
    notes: list[str]


class _RecipeChoices(NamedTuple):
    """The recipes to search, and the user's own to compare them with."""

    axes: Axes
    extra_axes: ExtraAxes
    baseline: Recipe | None
    notes: list[str]


def assemble_request(
    composed: Composed,
    presets: Presets,
    node_finder: NodeFinder,
    *,
    cached_rates: bool = True,
    reads_text: bool = True,
) -> Request:
    """Return the request in a composed config. `load_request` describes the two options."""
    config = composed.config
    ray, trainer = _ray_and_trainer(config)
    launcher = build_launcher(config["launcher"], ray, trainer)
    models, model_notes = build_models(
        config["model"], needs_profile=runs_transformers_code(config)
    )
    rated = _rated_cluster(composed, presets, node_finder, ray, launcher, trainer, cached_rates)
    baseline_section, kept, kept_notes = split_kept(config["baseline"], models[0])
    baseline_section, job_section = derive_global_batch(
        baseline_section, config["job"], config["recipe"], rated.cluster.devices
    )
    job, dataset, job_notes = build_job(job_section, models[0], rated.cluster)
    if "job.tokenizer" in composed.typed and dataset is None:
        job_notes.append("job.tokenizer changes nothing without job.dataset.")
    problem = Problem(model=models[0], job=job, cluster=rated.cluster)
    framework, framework_notes = framework_for(composed, problem, presets)
    framework = with_own_allocator(framework, composed)
    problem = replace(problem, framework=framework, emulate=trainer.emulate and framework.built_in)
    problem, trainer = with_its_trainer(problem, trainer, config)
    check_job(problem)
    problem, plugin_notes = with_plugins(problem, composed, trainer)
    composed, baseline_section, kept, kernel_notes = settle_megatron_kernel(
        composed, baseline_section, kept, problem
    )
    choices = _recipe_choices(composed, baseline_section, problem, trainer)
    search = _search_settings(config, rated.cluster)

    model_axes = _model_axes(config["model"], models)
    other_models = models[1:]
    cases, case_notes = _cases(config, problem, choices.axes, model_axes, search, presets)
    if cases:
        other_models = [case.model for case in cases if case.model != problem.model]
        if other_models:
            model_axes = ("name",)  # a case's own model has the case's name

    is_this_machine = ray.address is None and not launcher.is_queued and is_local(config["cluster"])
    framework_notes += kernel_package_notes(problem, is_this_machine=is_this_machine)
    return Request(
        problem=problem,
        axes=choices.axes,
        extra_axes=choices.extra_axes,
        model_axes=model_axes,
        other_models=tuple(other_models),
        cases=tuple(cases),
        baseline=choices.baseline,
        kept=kept,
        plan=build(PlanSettings, "plan", config["plan"]),
        search=search,
        trainer=trainer,
        gate=build(GateSettings, "gate", config["gate"]),
        ray=ray,
        launcher=launcher,
        out=convert("out", config["out"], str | None),
        text=read_training_text(job.data) if reads_text else "",
        notes=(
            *composed.notes,
            *model_notes,
            *_architecture_notes([problem.model, *(case.model for case in cases)], job),
            *job_notes,
            *framework_notes,
            *plugin_notes,
            *rated.notes,
            *choices.notes,
            *kept_notes,
            *kernel_notes,
            *case_notes,
        ),
        framework_notes=tuple(framework_notes),
        awaits_calibration=rated.awaits_calibration,
        stand_in=stand_in_for(problem, trainer, presets),
        dataset=dataset,
    )


def _ray_and_trainer(config: Config) -> tuple[RaySettings, TrainerSettings]:
    require_keys("trainer", config["trainer"], ["steps", "warmup_steps"])
    ray = build(RaySettings, "ray", config["ray"])
    batch_flags = as_list(config["trainer"].get("batch_flags", []))
    section = config["trainer"] | {"batch_flags": batch_flags}
    if section.get("entry") is None:
        section["entry"] = FULL_ENTRY
    trainer = build(TrainerSettings, "trainer", section)
    is_template_on_ray = ray.address and not trainer.capabilities.edits_command
    needs_ray_workers = config["cases"] or is_template_on_ray or listed_fields(config["model"])
    if trainer.capabilities.runs_own_command and needs_ray_workers:
        raise BadInput(
            f"trainer={trainer.kind} runs your launcher on one model: "
            "it takes no cases, model lists or ray.address."
        )
    return ray, trainer


def _rated_cluster(
    composed: Composed,
    presets: Presets,
    node_finder: NodeFinder,
    ray: RaySettings,
    launcher: LauncherSettings,
    trainer: TrainerSettings,
    cached_rates: bool,
) -> _RatedCluster:
    section = composed.config["cluster"]
    queue_notes: list[str] = []
    if launcher.is_queued:
        section, queue_notes = queue_cluster_section(section, launcher, presets)

    def build_pool(pool: dict[str, Any]) -> tuple[Cluster, list[str]]:
        own_prefix = f"{POOL_PREFIX}{pool['name']}."
        typed = frozenset(key.replace(own_prefix, "cluster.") for key in composed.typed)
        alone = replace(composed, config=composed.config | {"cluster": pool}, typed=typed)
        rated = _rated_cluster(alone, presets, node_finder, ray, launcher, trainer, cached_rates)
        return rated.cluster, rated.notes

    if section.get("pools"):
        cluster, notes = build_mixed(section, build_pool)
        return _RatedCluster(cluster, False, notes)
    node = node_finder.node(ray) if is_local(section) else None
    # A trace, which times no step, holds no real tensor either.
    here = ray.address is None and not launcher.is_queued and trainer.capabilities.times_steps
    cluster, notes = build_cluster(section, presets, here=here, trainer=trainer, node=node)
    if not trainer.capabilities.runs_own_command:  # which may have another Python
        cluster = with_installed_kernels(cluster, composed.config, node, here=here)
    notes += queue_notes
    notes += check_ranges(cluster, section, composed.typed, is_stored=composed.is_stored)
    cluster = with_fitted_pcie(cluster, section, composed.typed)
    if node:
        notes += node_finder.notes
    else:
        stated = stated_keys(section, cluster, presets)
        check_required_keys(cluster, stated, needs_rates=cached_rates)

    # Calibrated rates hold only together, so with one rate of the user's own none of them is used.
    wants_calibration = ray.address is None and is_local(section) and not states_a_rate(section)
    rates = read_cached_rates(cluster) if wants_calibration and cached_rates else {}
    cluster = cluster.with_rates(rates)
    note = assumed_rates_note(cluster) if cached_rates else None
    if note:
        notes.append(note)
    return _RatedCluster(cluster, wants_calibration and not rates, notes)


def _recipe_choices(
    composed: Composed, baseline_section: dict[str, Any], problem: Problem, trainer: TrainerSettings
) -> _RecipeChoices:
    section = composed.config["recipe"]
    axes, notes = build_axes(
        section, problem.cluster, emulate=problem.emulate, could_emulate=problem.framework.built_in
    )
    if problem.plugins and section.get("precision") in (AUTO, None):
        axes = with_needed_precisions(axes, problem)
    if not trainer.capabilities.times_steps and axes["compile"] is None:
        axes["compile"] = (False,)
        if problem.cluster.platform != "cpu":  # on a CPU, `auto` would not try it anyway
            notes.append(
                "Left out: compile, which a trace cannot follow. "
                "recipe.compile=false,true keeps it in."
            )
    notes += attention_kernel_notes(problem, axes)
    extra_axes = build_extra_axes(section.get("extra", {}))
    # A command is its own baseline, which a setting that is pinned for the search does not change.
    shared_axes = {} if trainer.capabilities.edits_command else axes
    baseline = build_baseline(baseline_section, problem, shared_axes, extra_axes)
    choices = _RecipeChoices(axes, extra_axes, baseline, notes)
    if trainer.capabilities.edits_command:
        return choices
    fused_losses = axes["fused_loss"] or (problem.framework.default_recipe.fused_loss,)
    if problem.workload.objective == "log_probs" and True not in fused_losses:
        notes.append(
            "Without recipe.fused_loss=true all the logits are held, as in TRL before 1.20. "
            "Set it for a later release, which always fuses the head."
        )
    if trainer.command:
        return _narrow_to_command(choices, Template(trainer.command), composed, problem)
    if extra_axes:
        raise BadInput(
            f"recipe.extra.{min(extra_axes)} is a switch of your own script, "
            "so it needs trainer=command."
        )
    return choices


def _narrow_to_command(
    choices: _RecipeChoices, template: Template, composed: Composed, problem: Problem
) -> _RecipeChoices:
    """Return the choices with only those fields searched that reach the user's command."""
    passed = fields_passed_on(template, problem, choices.extra_axes)
    axes = dict(choices.axes)
    if "precision" not in passed and composed.config["recipe"].get("precision") in (AUTO, None):
        axes["precision"] = None  # the user has not pinned it, so the baseline's holds
    switches: Axes = {EXTRA_PREFIX + name: values for name, values in choices.extra_axes.items()}
    kept, notes = narrow_axes(axes | switches, passed, problem, choices.baseline, composed.typed)
    check_on_off_fields(template, kept, choices.baseline)
    return choices._replace(
        axes={field: kept[field] for field in RECIPE_FIELDS},
        notes=[*choices.notes, *notes, *command_warnings(template, switches)],
    )


def _search_settings(config: Config, cluster: Cluster) -> SearchSettings:
    search = build_search(config["search"])
    if "cost" in search.objective and cluster.price_per_device_hour is None:
        raise BadInput(
            "search.objective=cost needs a price. Add cluster.price_per_device_hour=, such as 2.5."
        )
    return search


def _model_axes(section: dict[str, Any], models: Sequence[Model]) -> tuple[str, ...]:
    """Return the listed fields in which the legal models differ."""
    return tuple(
        name
        for name in listed_fields(section)
        if len({getattr(model, name) for model in models}) > 1
    )


def _cases(
    config: Config,
    problem: Problem,
    axes: Axes,
    model_axes: Sequence[str],
    search: SearchSettings,
    presets: Presets,
) -> tuple[list[Case], list[str]]:
    """Return the cases and their notes. Raise BadInput if another setting conflicts with them."""
    if not config["cases"]:
        return [], []
    searched = [f"model.{name}" for name in model_axes]
    for field in listed_fields(config["recipe"]):
        if len(axes.get(field) or ()) > 1:
            searched.append(f"recipe.{field}")
    if searched:
        raise BadInput(
            f"{searched[0]} has several values, and the config lists cases. Make each value a case."
        )

    cases, notes = build_cases(config, problem, axes, presets)
    for case in cases:
        if case.job and not search.must_pass:
            raise BadInput(
                f"cases.{case.name} sets job.*, so its speed compares with no other. "
                "It needs search.must_pass."
            )
    return cases, notes


def _architecture_notes(models: Sequence[Model], job: Job) -> Iterator[str]:
    for model in dict.fromkeys(models):
        if model.approximate:
            yield f"{model.name} is approximate: {model.approximate}."
        yield from notes_on_profile(model, job)
        asks_for_groups = model.expert_groups > model.expert_groups_per_token
        if model.experts and asks_for_groups and not model.routes_by_group:
            yield (
                f"{model.experts} experts do not fill model.expert_groups={model.expert_groups}, "
                "so any may be chosen."
            )
    if job.expert_imbalance != Job.expert_imbalance and not any(model.experts for model in models):
        yield f"job.expert_imbalance changes nothing, since {models[0].name} has no experts."
