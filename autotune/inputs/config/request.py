"""From command-line words to a Request, and from a Request back to a config that gives the same one."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from autotune.inputs.config.axes import AUTO, build_axes, build_extra_axes
from autotune.inputs.config.baseline import BEST_CONFIG, build_baseline, with_its_batch
from autotune.inputs.config.cases import build_cases
from autotune.inputs.config.cluster_checks import assumed_rates_note, check_described, check_ranges
from autotune.inputs.config.clusters import build_cluster, cluster_section, is_local, stated_keys
from autotune.inputs.config.command import cautions, check_told_apart, narrowed, passed_on
from autotune.inputs.config.compose import Composed, Config, escaped
from autotune.inputs.config.demo import compose_with_demo
from autotune.inputs.config.frameworks import build_framework, named_framework
from autotune.inputs.config.jobs import build_job
from autotune.inputs.config.models import DERIVED, build_models
from autotune.inputs.config.origins import naming_files
from autotune.inputs.config.overrides import Overrides, parse_overrides
from autotune.inputs.config.presets import Presets, find_presets
from autotune.inputs.config.search import build_search
from autotune.inputs.config.typed import build, convert, require_keys
from autotune.inputs.files import exists, user_path
from autotune.inputs.machine.local import FindRayNode, Local
from autotune.inputs.machine.rate_cache import is_unrated_local, read_cached_rates
from autotune.rules.jobs import check_job
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.gate import GateSettings
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, RECIPE_FIELDS, Choice
from autotune.schema.request import PlanSettings, RaySettings, Request
from autotune.schema.result import CONFIG
from autotune.schema.template import Template
from autotune.schema.text import read_training_text
from autotune.schema.trainer import TrainerSettings


def load_request(
    words: Sequence[str],
    *,
    config_dir: Path | None = None,
    one_recipe: bool = False,
    model_axes: bool = True,
    cached_rates: bool = True,
    reads_text: bool = True,
    for_sweep: bool = False,
    find_ray_node: FindRayNode | None = None,
) -> Request:
    """The first word may be a saved config or a sweep's folder.

    With `one_recipe`, a folder stands for its winner, and a list of values is refused. Without `cached_rates`,
    the rates are about to be measured: cluster=local has the catalogue's, and another device need state none.
    Without `reads_text`, job.data need not exist, and nothing can be trained. `for_sweep` makes cluster=cpu alone
    the CPU demo. `find_ray_node` lets cluster=local stand for a node of the Ray cluster, if this machine has no GPU.
    """
    presets = find_presets(config_dir)
    overrides = _parse(words, presets, BEST_CONFIG if one_recipe else CONFIG)
    for key, value in overrides.values.items():
        if one_recipe and key.startswith("recipe.") and isinstance(value, list) and len(value) > 1:
            raise BadInput(
                f"{key} has several values, and this command takes one recipe. `sweep` and `plan` search."
            )
    local = Local(find_ray_node)
    with naming_files(overrides):
        composed = compose_with_demo(overrides, presets, config_dir, local, for_sweep=for_sweep)
        request = _build(composed, presets, local, cached_rates, reads_text)
    return request if model_axes and not one_recipe else _of_one_model(request)


def load_requests(words: Sequence[str], *, config_dir: Path | None = None) -> list[Request]:
    """As `load_request`, but `cluster=` and `cluster.devices=` may be lists. Every request has the same job."""
    presets = find_presets(config_dir)
    overrides = _parse(words, presets, CONFIG)
    sizes = overrides.values.pop("cluster.devices", AUTO)
    if sizes == []:
        raise BadInput("cluster.devices has no values.")
    named = overrides.groups.get("cluster", "")
    requests, errors, local = [], {}, Local()
    for name in dict.fromkeys([named] if exists(user_path(named)) else named.split(",")):
        groups = overrides.groups | ({"cluster": name.strip()} if named else {})
        with naming_files(its := replace(overrides, groups=groups)):
            composed = compose_with_demo(its, presets, config_dir, local)
        for size in sizes if isinstance(sizes, list) else [sizes]:
            cluster = composed.config["cluster"] | ({} if size == AUTO else {"devices": size})
            try:
                with naming_files(
                    its
                    if size == AUTO
                    else replace(its, values=its.values | {"cluster.devices": size})
                ):
                    sized = replace(composed, config=composed.config | {"cluster": cluster})
                    requests.append(_build(sized, presets, local))
            except BadInput as error:
                errors[f"{size} x {name or 'local'}" if size != AUTO else name] = error
    if not requests:
        raise next(iter(errors.values()))
    left_out = tuple(f"Left out: {label}. {error}" for label, error in errors.items())
    requests[0] = replace(requests[0], notes=requests[0].notes + left_out)
    job = max((request.problem.job for request in requests), key=lambda job: job.tokens_per_step)
    return [
        _of_one_model(replace(request, problem=replace(request.problem, job=job)))
        for request in requests
    ]


def _of_one_model(request: Request) -> Request:
    if request.cases:
        raise BadInput("This config lists cases, which only `autotune sweep` runs.")
    if request.model_axes:
        raise BadInput(
            f"model.{request.model_axes[0]} has several values, and this command takes one model. "
            "`autotune sweep` searches them with trials, and `autotune shape` proposes shapes by the prior."
        )
    return request


def _parse(words: Sequence[str], presets: Presets, file_in_folder: str) -> Overrides:
    saved = None
    if words and words[0] and exists(Path(words[0])):
        saved, words = Path(words[0]), words[1:]
        if saved.is_dir():
            if (saved / CONFIG).exists() and not (saved / file_in_folder).exists():
                raise BadInput(
                    f"The sweep in {saved} has no winner yet. `autotune sweep {saved}` resumes it."
                )
            saved, words = saved / file_in_folder, [f"out={saved}", *words]
    return parse_overrides(words, presets, saved)


def _build(
    composed: Composed,
    presets: Presets,
    local: Local,
    cached_rates: bool = True,
    reads_text: bool = True,
) -> Request:
    config = composed.config
    require_keys("trainer", config["trainer"], ["entry", "steps", "warmup_steps"])
    ray = build(RaySettings, "ray", config["ray"])
    trainer = build(TrainerSettings, "trainer", config["trainer"])
    if trainer.is_command and (config["cases"] or ray.address or _lists_in(config["model"])):
        raise BadInput(
            "trainer=command runs your launcher on one model: it takes no cases, model lists or ray.address."
        )
    (model, *other_models), left_out = build_models(config["model"])
    cluster, cluster_notes, awaits_calibration = _cluster(
        composed, presets, local, ray, trainer, cached_rates
    )
    baseline_section, job_section = with_its_batch(
        config["baseline"], config["job"], config["recipe"], cluster.devices
    )
    job, job_notes = build_job(job_section, model, cluster)
    framework = build_framework(config["framework"])
    emulate = trainer.emulate and framework.built_in
    problem = Problem(model=model, job=job, cluster=cluster, framework=framework, emulate=emulate)
    check_job(problem)
    axes, axis_notes = build_axes(
        config["recipe"], cluster, emulate=emulate, could_emulate=framework.built_in
    )
    if trainer.kind == "trace" and axes["compile"] is None:
        axes |= {"compile": (False,)}
        if cluster.platform != "cpu":  # where a trial would not compile either
            axis_notes.append(
                "Left out: compile, which a trace cannot follow. recipe.compile=false,true keeps it in."
            )
    extra_axes = build_extra_axes(config["recipe"].get("extra", {}))
    baseline = build_baseline(baseline_section, problem, axes, extra_axes)
    if trainer.command:
        passed = passed_on(template := Template(trainer.command), problem, extra_axes)
        if "precision" not in passed and config["recipe"].get("precision") in (AUTO, None):
            axes |= {"precision": None}  # the user has not pinned it, so the baseline's holds
        switches = {EXTRA_PREFIX + name: values for name, values in extra_axes.items()}
        kept, unsearched = narrowed(axes | switches, passed, problem, baseline, composed.typed)
        check_told_apart(template, kept, baseline)
        axes = {field: kept[field] for field in RECIPE_FIELDS}
        axis_notes += [*unsearched, *cautions(template, dict(switches))]
    elif extra_axes:
        raise BadInput(
            f"recipe.extra.{min(extra_axes)} is a switch of your own script, so it needs trainer=command."
        )
    search = build_search(config["search"])
    if "cost" in search.objective and cluster.price_per_device_hour is None:
        raise BadInput(
            "search.objective=cost needs a price. Add cluster.price_per_device_hour=, such as 2.5."
        )
    listed = _lists_in(config["model"])
    model_axes = tuple(
        name
        for name in listed
        if any(vars(each)[name] != vars(model)[name] for each in other_models)
    )
    if config["cases"] and model_axes:
        raise BadInput(
            f"model.{model_axes[0]} has several values, and the config lists cases. Make each value a case."
        )
    for field, values in config["recipe"].items() if config["cases"] else ():
        if isinstance(values, list) and len(axes.get(field) or ()) > 1:
            raise BadInput(
                f"recipe.{field} has several values, and the config lists cases. Make each value a case."
            )
    cases, case_notes = build_cases(config, problem, axes, presets)
    if (own := next((case for case in cases if case.job), None)) and not search.must_pass:
        raise BadInput(
            f"cases.{own.name} sets job.*, so its speed compares with no other. It needs search.must_pass."
        )
    if cases and (other_models := [case.model for case in cases if case.model != model]):
        model_axes = ("name",)  # a case's own model has the case's name
    return Request(
        problem=problem,
        axes=axes,
        extra_axes=extra_axes,
        model_axes=model_axes,
        other_models=tuple(other_models),
        cases=tuple(cases),
        baseline=baseline,
        plan=build(PlanSettings, "plan", config["plan"]),
        search=search,
        trainer=trainer,
        gate=build(GateSettings, "gate", config["gate"]),
        ray=ray,
        out=convert("out", config["out"], str | None),
        text=read_training_text(job.data) if reads_text else "",
        notes=(
            *composed.notes,
            *left_out,
            *_model_notes([model, *(case.model for case in cases)], job),
            *job_notes,
            *cluster_notes,
            *axis_notes,
            *case_notes,
        ),
        awaits_calibration=awaits_calibration,
        stand_in=None
        if framework.built_in or trainer.is_command
        else named_framework("native", presets),
    )


def _cluster(
    composed: Composed,
    presets: Presets,
    local: Local,
    ray: RaySettings,
    trainer: TrainerSettings,
    cached_rates: bool,
) -> tuple[Cluster, list[str], bool]:
    """The cluster, notes for the user, and whether it is this machine with no rates yet."""
    section = composed.config["cluster"]
    node = local.node(ray) if is_local(section) else None
    here = ray.address is None and trainer.kind != "trace"
    cluster, notes = build_cluster(section, presets, here=here, trainer=trainer.kind, node=node)
    notes += check_ranges(cluster, section, composed.typed, is_stored=composed.is_stored)
    if node:
        notes += local.notes
    else:
        check_described(cluster, stated_keys(section, cluster, presets), needs_rates=cached_rates)
    unrated = ray.address is None and is_unrated_local(section)
    rates = read_cached_rates(cluster) if unrated and cached_rates else {}
    cluster = cluster.with_rates(rates)
    if cached_rates and (note := assumed_rates_note(cluster)):
        notes.append(note)
    return cluster, notes, unrated and not rates


def _lists_in(section: Config) -> list[str]:
    return [name for name, values in section.items() if isinstance(values, list)]


def _model_notes(models: Sequence[Model], job: Job) -> Iterator[str]:
    for model in dict.fromkeys(models):
        if model.approximate:
            yield f"{model.name} is approximate: {model.approximate}."
        if (
            model.experts
            and model.expert_groups > model.expert_groups_per_token
            and not model.routes_by_group
        ):
            groups = f"model.expert_groups={model.expert_groups}"
            yield f"{model.experts} experts do not fill {groups}, so any may be chosen."
    if job.expert_imbalance != Job.expert_imbalance and not any(model.experts for model in models):
        yield f"job.expert_imbalance changes nothing, since {models[0].name} has no experts."


def _as_written(axis: tuple[Choice, ...] | None) -> Any:
    """A bare null would mean the framework's usual value."""
    if axis is None:
        return AUTO
    return list(axis) if len(axis) > 1 or None in axis else next(iter(axis), None)


def _model_section(request: Request) -> dict[str, Any]:
    models, section = [problem.model for problem in request.problems], asdict(request.problem.model)
    for name in () if request.cases else section:
        values = list(dict.fromkeys(getattr(model, name) for model in models))
        if name in request.model_axes:
            section[name] = values
        elif name in DERIVED and len(values) > 1:
            section[name] = None
    return section


def to_config(request: Request) -> Config:
    """Every setting with its final value. Nothing is left to detect or download."""
    problem = request.problem
    sections = {
        "model": _model_section(request),
        "job": asdict(problem.job),
        "cluster": cluster_section(problem.cluster),
        "framework": asdict(problem.framework),
        "recipe": {field: _as_written(values) for field, values in request.axes.items()}
        | ({"extra": request.extra_axes} if request.extra_axes else {}),
        "baseline": request.baseline.to_json() if request.baseline else {},
        **(
            {"cases": {case.name: case.overrides for case in request.cases}}
            if request.cases
            else {}
        ),
        **{
            name: asdict(getattr(request, name))
            for name in ("plan", "search", "trainer", "gate", "ray")
        },
    }
    plain: Config = json.loads(
        json.dumps(escaped({**sections, "out": request.out}))
    )  # tuples become lists
    return plain
