"""A sweep's winner, or the recipe that a plan chooses, as another framework's launch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.frameworks.launch import LAUNCH, SLURM, Launch, launch_script, slug, slurm_script
from autotune.frameworks.legality import check_exportable
from autotune.frameworks.targets import TARGETS
from autotune.inputs.config.frameworks import named_framework
from autotune.inputs.config.presets import find_presets
from autotune.inputs.files import read_mapping, user_path
from autotune.planning.estimate import Estimate
from autotune.planning.explain import explain
from autotune.planning.plan import plan
from autotune.schema.errors import BadInput, suggest
from autotune.schema.recipe import Choice, as_typed, fields_that
from autotune.schema.request import Request
from autotune.schema.sweep_files import CONFIG, MANIFEST
from autotune.schema.units import format_bytes
from autotune.storage.exports import write_export

EXPORTS = "export"
LAYOUT_FIELDS = fields_that(lambda declared: declared.changes_checkpoints)


@dataclass(frozen=True, kw_only=True)
class Exported:
    out: Path
    estimate: Estimate  # in the target
    release: str
    launch: Launch
    files: dict[str, str]
    warnings: list[str]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {
            "out": str(self.out),
            "target": self.estimate.problem.framework.name,
            "release": self.release,
            **self.estimate.to_json(),
            "files": list(self.files),
            "changes": self.launch.changes,
            "warnings": self.warnings,
        }


def export(request: Request, to: str | None = None) -> Exported:
    """`to` defaults to the request's framework. Fields that the request leaves open are as `plan` chooses them."""
    request = _in_framework(request, to)
    name = request.problem.framework.name
    try:
        estimate, notes = _chosen(request)
        check_exportable(request.problem, estimate.recipe)
    except BadInput as error:
        raise BadInput(f"No exact export to {name}. {error}") from error
    target, out = TARGETS[name], _out(request)
    launch = target.export(request.run(estimate.recipe))
    title = f"{slug(request.problem.model.name)}: {estimate.label}, for {target.release}. Written by autotune."
    exported = Exported(
        out=out,
        estimate=estimate,
        release=target.release,
        launch=launch,
        files=launch.files
        | {LAUNCH: launch_script(launch, title), SLURM: slurm_script(request.problem, out)},
        warnings=[*launch.warnings, *_warnings(request, estimate)],
        notes=notes,
    )
    write_export(out, exported.files, exported.to_json())
    return exported


def _in_framework(request: Request, to: str | None) -> Request:
    stated = request.problem.framework
    framework = named_framework(to, find_presets(None)) if to else stated
    if framework is None or framework.name not in TARGETS:
        asked = f"--to {to}" if to else f"framework={stated.name}"
        raise BadInput(f"{asked} has no export. {suggest(to or stated.name, TARGETS)}")
    if framework.name == stated.name:
        return request
    return replace(request, problem=replace(request.problem, framework=framework, emulate=False))


def _chosen(request: Request) -> tuple[Estimate, list[str]]:
    """A recipe that is stated in full is exported even if it should not fit."""
    if all(request.axes.values()):
        return explain(request).estimate, list(request.notes)
    planned = plan([replace(request, baseline=None)])
    return planned.answers[0], planned.notes


def stored_sweep(request: Request) -> Path | None:
    """Return the folder of the sweep that the request was read from, if it was."""
    folder = user_path(request.out) if request.out else None
    return folder if folder and (folder / MANIFEST).is_file() else None


def _out(request: Request) -> Path:
    if request.out and not stored_sweep(request):
        return user_path(request.out)
    return (stored_sweep(request) or Path()) / EXPORTS / request.problem.framework.name


def _warnings(request: Request, estimate: Estimate) -> Iterator[str]:
    cluster, name, recipe = request.problem.cluster, request.problem.framework.name, estimate.recipe
    if cluster.platform not in ("cuda", "rocm") and TARGETS[name].needs_gpus:
        yield f"This launch needs CUDA or ROCm GPUs, and the recipe was chosen for cluster={cluster.device}."
    elif estimate.fit != "fits":
        peak, limit = (
            format_bytes(estimate.prediction.peak_bytes),
            format_bytes(cluster.memory_bytes),
        )
        yield f"In {name} it may not fit: its peak is predicted at {peak} of {limit}."
    if switches := " ".join(
        f"{key}={as_typed(*values)}" for key, values in request.extra_axes.items()
    ):
        yield f"No export carries your script's own switches. Set them yourself: {switches}."
    if recipe.lossy_choices:
        yield f"It changes what is learned: {', '.join(recipe.lossy_choices)}."
    if advice := TARGETS[name].checkpoints:
        before = _baseline(request)
        changed = [
            f"{field} {as_typed(before[field])} -> {as_typed(getattr(recipe, field))}"
            for field in LAYOUT_FIELDS
            if field in before and before[field] != getattr(recipe, field)
        ]
        if changed:
            yield f"A checkpoint of your baseline may not load, with {', '.join(changed)}. {advice}."
        elif not before:
            yield f"A checkpoint of another layout may not load. {advice}."


def _baseline(request: Request) -> dict[str, Choice]:
    """The user's own recipe. A sweep's winner is stored without it."""
    if request.baseline:
        return request.baseline.values
    sweep = stored_sweep(request)
    stored = (
        read_mapping(sweep / CONFIG).get("baseline")
        if sweep and (sweep / CONFIG).is_file()
        else None
    )
    return stored if isinstance(stored, dict) else {}
