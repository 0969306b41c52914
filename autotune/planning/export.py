"""Write a sweep's winner, or the recipe that a plan chooses, as a framework's config and launch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.frameworks import TARGET_NAMES
from autotune.frameworks.launch import LAUNCH, SLURM, Launch, launch_script, slug
from autotune.frameworks.legality import check_exportable
from autotune.frameworks.sbatch import slurm_script
from autotune.frameworks.targets import Target, target_named
from autotune.frameworks.vocabulary import (
    changes_in_words,
    settings_in_words,
    typed_in_words,
    uses_tool_keys,
)
from autotune.inputs.config.frameworks import named_framework
from autotune.inputs.config.presets import find_presets
from autotune.inputs.files import read_mapping, user_path
from autotune.planning.cautions import without_cautions
from autotune.planning.estimate import Estimate
from autotune.planning.explain import explain
from autotune.schema.comparable import why_set_apart
from autotune.schema.errors import BadInput, suggest
from autotune.schema.kept import KeptSettings
from autotune.schema.recipe import RECIPE_FIELDS, Choice, Recipe, as_typed, fields_that
from autotune.schema.request import Request
from autotune.schema.sweep_files import CONFIG, MANIFEST
from autotune.schema.units import format_bytes
from autotune.storage.exports import write_export
from autotune.storage.later_fields import ADDED_SINCE_THE_FIRST

EXPORTS = "export"
LAYOUT_FIELDS = fields_that(lambda declared: declared.changes_checkpoints)


@dataclass(frozen=True, kw_only=True)
class Exported:
    """This is what `export` wrote, and where."""

    out: Path
    estimate: Estimate
    """The recipe, as it is predicted to run in the target."""
    release: str
    launch: Launch
    files: dict[str, str]
    warnings: list[str]
    notes: list[str]

    def __repr__(self) -> str:
        """Return where the files are, without their text."""
        return f"<Exported: {', '.join(self.files)} in {self.out}, for {self.release}>"

    def to_json(self) -> dict[str, Any]:
        """Return the export as --json prints it."""
        return {
            "out": str(self.out),
            "target": self.estimate.problem.framework.target,
            "release": self.release,
            **self.estimate.to_json(),
            "files": list(self.files),
            "changes": self.launch.changes,
            "warnings": self.warnings,
        }


def export(request: Request, to: str | None = None) -> Exported:
    """Write the request's recipe for the framework `to`, which defaults to the request's own.

    Fields that the request leaves open are as `plan` chooses them, among the recipes that the
    framework does not warn of.
    """
    if to:
        request = _in_framework(request, to)
    problem = request.problem
    target_name = problem.framework.target
    if target_name is None:
        raise BadInput(
            f"framework={problem.framework.name} has no export. "
            f"Add --to with one of {', '.join(TARGET_NAMES)}."
        )
    try:
        estimate, notes = _chosen(request, target_named(target_name))
        stated = [field for field in RECIPE_FIELDS if request.axes[field]]
        check_exportable(problem, estimate.recipe, stated)
    except BadInput as error:
        raise BadInput(f"No exact export to {target_name}. {error}") from error

    target, out = target_named(target_name), _output_folder(request, target_name)
    launch = target.export(request.run_to_export(estimate.recipe))
    release = launch.release or target.release
    title = f"{slug(problem.model.name)}: {estimate.name}, for {release}. Written by autotune."
    scripts = {LAUNCH: launch_script(launch, title), SLURM: slurm_script(problem, launch, out)}
    exported = Exported(
        out=out,
        estimate=estimate,
        release=release,
        launch=launch,
        files=launch.files | scripts,
        warnings=[*launch.warnings, *_warnings(request, estimate, target_name)],
        notes=notes,
    )
    write_export(out, exported.files, exported.to_json())
    return exported


def _in_framework(request: Request, to: str) -> Request:
    """Return the request under the profile `to`, unless that is its own profile or its target."""
    framework = named_framework(to, find_presets(None))
    if framework is None or framework.target is None:
        raise BadInput(f"--to {to} has no export. {suggest(to, TARGET_NAMES)}")
    own = request.problem.framework
    if framework.target == own.target and framework.name in (own.name, own.target):
        return request
    problem = replace(
        request.problem, framework=framework, emulate=False, trials_in_transformers=False
    )
    notes = tuple(note for note in request.notes if note not in request.framework_notes)
    return replace(request, problem=problem, notes=notes, framework_notes=())


def _chosen(request: Request, target: Target) -> tuple[Estimate, list[str]]:
    """Return the recipe to export, with notes. One that is stated in full need not fit."""
    # The winner of an earlier release states all the fields that it had.
    later = {field for field in ADDED_SINCE_THE_FIRST if request.axes[field] == ()}
    if all(axis or field in later for field, axis in request.axes.items()):
        return explain(request).estimate, list(request.notes)
    return without_cautions(replace(request, baseline=None), target)


def stored_sweep(request: Request) -> Path | None:
    """Return the folder of the sweep that the request was read from, if it was."""
    folder = user_path(request.out) if request.out else None
    return folder if folder and (folder / MANIFEST).is_file() else None


def _output_folder(request: Request, target_name: str) -> Path:
    if sweep := stored_sweep(request):
        return sweep / EXPORTS / target_name
    return user_path(request.out) if request.out else Path(EXPORTS, target_name)


def _warnings(request: Request, estimate: Estimate, target_name: str) -> Iterator[str]:
    cluster, recipe, target = request.problem.cluster, estimate.recipe, target_named(target_name)
    if target.needs_gpus and cluster.platform not in ("cuda", "rocm"):
        yield (
            "This launch needs CUDA or ROCm GPUs, "
            f"and the recipe was chosen for cluster={cluster.device}."
        )
    elif estimate.fit != "fits":
        peak = format_bytes(estimate.prediction.peak_bytes)
        capacity = cluster.memory_in_words
        yield f"In {target_name} it may not fit: its peak is predicted at {peak} of {capacity}."
    if request.extra_axes:
        switches = [f"{name}={as_typed(*values)}" for name, values in request.extra_axes.items()]
        yield (
            "No export carries your script's own switches. "
            f"Set them yourself: {' '.join(switches)}."
        )
    if request.kept:
        yield from _kept_warnings(request.kept, recipe, target)
    if estimate.lossy_choices:
        lossy = [
            typed_in_words(request.problem, choice, recipe) for choice in estimate.lossy_choices
        ]
        yield f"It changes what is learned: {', '.join(lossy)}."
    if reason := why_set_apart(request.problem, recipe.technique):
        yield f"{recipe.technique} {reason}."
    if target.checkpoint_advice and (risk := _checkpoint_risk(request, recipe)):
        yield f"{risk}. {target.checkpoint_advice}."


def _kept_warnings(kept: KeptSettings, recipe: Recipe, target: Target) -> Iterator[str]:
    if target.name != kept.target:
        yield f"Only an export to {kept.target} carries these settings of your baseline: {kept}."
    elif target.unsuited_settings and (names := target.unsuited_settings(kept, recipe)):
        yield f"Left out, since they do not suit this recipe: your baseline's {', '.join(names)}."


def _checkpoint_risk(request: Request, recipe: Recipe) -> str | None:
    """Return why the user's checkpoint may not load, or None if the recipe keeps its layout."""
    before, after = _baseline_values(request), recipe.values
    if not before:
        return "A checkpoint of another layout may not load"
    fields = [field for field in LAYOUT_FIELDS if before.get(field, after[field]) != after[field]]
    if not fields:
        return None
    problem = request.problem
    if uses_tool_keys(problem):
        old = settings_in_words(
            problem, {field: before[field] for field in fields}, request.baseline
        )
        changes = f"{changes_in_words(problem, recipe, fields)} in the place of {old}"
    else:
        changes = ", ".join(
            f"{field} {as_typed(before[field])} -> {as_typed(after[field])}" for field in fields
        )
    return f"A checkpoint of your baseline may not load, with {changes}"


def _baseline_values(request: Request) -> dict[str, Choice]:
    """Return the user's own recipe. A winner's file lacks it, so the sweep's config is read."""
    if request.baseline:
        return request.baseline.values
    sweep = stored_sweep(request)
    if sweep is None or not (sweep / CONFIG).is_file():
        return {}
    stored = read_mapping(sweep / CONFIG).get("baseline")
    return stored if isinstance(stored, dict) else {}
