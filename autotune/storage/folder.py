"""One driver holds a sweep's folder at a time, and only its own sweep may write to it."""

import fcntl
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.frameworks.launch import slug
from autotune.inputs.config.baseline import BEST_CONFIG
from autotune.inputs.config.keys import Config
from autotune.inputs.config.saved_config import to_config
from autotune.inputs.config.stored_plugins import plugins_section
from autotune.inputs.config.values import escaped
from autotune.inputs.suffixes import CODE_SUFFIXES
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.recipe import RECIPE_FIELDS
from autotune.schema.request import Request
from autotune.schema.result import SweepResult
from autotune.schema.secrets import secret_in
from autotune.schema.sweep_files import BEST_RUN, CONFIG, LOST_TIME, MANIFEST, RUN_TABLE, TRIALS
from autotune.storage.conditions import conditions_of
from autotune.storage.files import write_json, write_text, write_yaml
from autotune.storage.identity import identity_of
from autotune.storage.later_fields import later_fields
from autotune.storage.learned import write_learned
from autotune.storage.location import differing_settings, join_briefly, locate
from autotune.storage.manifest import (
    RESULT,
    Manifest,
    changes_since,
    read_manifest,
    stored_conditions,
    write_manifest,
)
from autotune.storage.run_table import run_table
from autotune.storage.widening import declined_axes, opened_axes

STUDY = "study.db"
REPORT = "report.html"
RESULT_FILES = (CONFIG, RESULT, RUN_TABLE, BEST_CONFIG, BEST_RUN)
EARLIER = "earlier"  # holds the sweeps whose conditions have changed
ANOTHER_OUT = "Choose another out=."


class SweepIsRunning(BadInput):
    """Another process holds the folder's lock."""


@dataclass(frozen=True)
class Folder:
    """This is a sweep's folder, while this process holds its lock."""

    path: Path
    sweep_id: str
    """Ties the folder to its runs in MLflow, wherever it is moved."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """What the user should know about the stored trials."""

    @property
    def study_path(self) -> Path:
        """The file of the Optuna study."""
        return self.path / STUDY

    @property
    def result_files(self) -> list[Path]:
        """The result files that exist, the report among them."""
        return [self.path / name for name in (*RESULT_FILES, REPORT) if (self.path / name).exists()]

    def write_config(self, request: Request) -> None:
        """Save every setting but `out`, so that the folder can be moved."""
        write_yaml(self.path / CONFIG, _stored_config(request) | {"out": None})

    def write_result(self, result: SweepResult) -> None:
        """Save the result, its run table, its lessons, and the winner's config and run file."""
        write_json(self.path / RESULT, result.to_json())
        if result.trials:
            write_text(self.path / RUN_TABLE, run_table(result))
        write_learned(self.path, result)
        best = result.best
        if best is None:
            return
        request = result.request
        winner = request.pinned_to(best.recipe, best.model)
        write_yaml(self.path / BEST_CONFIG, _stored_config(winner))
        technique = best.recipe.technique
        if technique and not request.problem.plugin(technique).source:
            # `tell` loads no plug-in, and an earlier winner's file must not stay.
            (self.path / BEST_RUN).unlink(missing_ok=True)
        elif request.is_native:
            write_json(self.path / BEST_RUN, request.run(best.recipe, best.model).to_json())


def _stored_config(request: Request) -> Config:
    plugins: Config = escaped(plugins_section(request.problems))
    return to_config(request) | plugins


def folder_path(request: Request) -> Path:
    """Return the folder that the sweep would use. Raise BadInput if it would store a secret."""
    path = locate(request).path
    if not (path / MANIFEST).exists():
        refuse_secrets(request)
    return path


@contextmanager
def open_folder(request: Request) -> Iterator[Folder]:
    """Lock the sweep's folder. Whatever trials it then holds ran under the current conditions."""
    location = locate(request)
    path = location.path
    notes = [location.note] if location.note else []
    with locked(path):
        if (path / MANIFEST).exists():
            notes += _resume(path, request)
        else:
            _claim(path, request)
        folder = Folder(path, read_manifest(path, suggestion=ANOTHER_OUT).id, tuple(notes))
        folder.write_config(request)
        yield folder


def locked(path: Path) -> AbstractContextManager[None]:
    """Create the folder if need be, and hold its lock. Raise SweepIsRunning if another does."""
    return _holding(path, ".lock", fcntl.LOCK_EX | fcntl.LOCK_NB)


def in_turn(path: Path) -> AbstractContextManager[None]:
    """Wait for any other `ask` or `tell`. Whatever then holds the folder's lock is a sweep."""
    return _holding(path, ".turn", fcntl.LOCK_EX)


@contextmanager
def _holding(path: Path, name: str, operation: int) -> Iterator[None]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / name).open("w")
    except OSError as error:
        raise BadInput(
            f"out={path} cannot be written: {error.strerror}. Choose another folder."
        ) from error
    with lock:  # the system releases it, however this process ends
        try:
            fcntl.flock(lock, operation)
        except BlockingIOError as error:
            raise SweepIsRunning(
                f"Another sweep is running in {path}. Wait for it, or choose another out=."
            ) from error
        except OSError as error:
            raise BadInput(
                f"out={path} is on a file system without locks ({error.strerror}). Choose another."
            ) from error
        yield


def _claim(path: Path, request: Request) -> None:
    """Make the folder a new sweep's, unless that would overwrite a file."""
    refuse_secrets(request)
    for name in (*RESULT_FILES, STUDY):
        if (path / name).exists():
            raise BadInput(
                f"out={path} is not a sweep's folder, and its {name} would be overwritten. "
                "Choose another."
            )
    write_manifest(path, _new_manifest(request))


def _new_manifest(request: Request, later: Sequence[str] = ()) -> Manifest:
    """Return a manifest. The `later` fields stay out, so that their defaults stay as they were."""
    return Manifest(
        id=uuid.uuid4().hex,
        identity=identity_of(request),
        declined_axes=declined_axes(request),
        recipe_fields=[field for field in RECIPE_FIELDS if field not in later],
        conditions={},
    )


def refuse_secrets(request: Request) -> None:
    """Raise BadInput if the command or a switch holds a secret.

    This is not checked when a config is read, so that a sweep stored with a secret still opens.
    """
    settings = {"trainer.command": request.trainer.command or ""}
    for name, values in request.extra_axes.items():
        settings[f"recipe.extra.{name}"] = " ".join(f"{name}={value}" for value in values)
    for key, text in settings.items():
        if secret := secret_in(text):
            raise BadInput(
                f"{key} sets {secret}, and a sweep stores it, logs it and shows it in the report. "
                "Export a secret in your shell, such as HF_TOKEN: trials inherit it."
            )


def _resume(path: Path, request: Request) -> list[str]:
    """Prepare a stored sweep's folder for this request, and return notes on what that took."""
    stored = read_manifest(path, suggestion=ANOTHER_OUT)
    opened = opened_axes(stored, request)
    if settings := differing_settings(stored, request, opened):
        raise BadInput(f"{path} holds a different sweep: {'; '.join(settings)}. {ANOTHER_OUT}")
    _require_scripts(path, stored)
    if changes := changes_since(path, stored, conditions_of(request)):
        earlier = set_aside(path, stored)
        write_manifest(path, _new_manifest(request, later_fields(stored)))
        return [not_reused_note(changes, earlier)]

    notes = []
    if opened:
        notes.append(f"The stored sweep goes on in a wider space, with {', '.join(opened)} open.")
    if stored.conditions is None and request.trainer.capabilities.runs_own_command:
        notes.append(
            "This sweep was stored without its files and package versions, which are taken to be "
            "as they were. If they have changed, choose another out=."
        )
    _renew_manifest(path, stored, request)
    return notes


def not_reused_note(changes: list[str], earlier: Path) -> str:
    """Return the note on trials that were set aside in the folder `earlier`."""
    reasons = join_briefly(changes)
    return f"The stored trials are not reused, since {reasons}. They are kept in {earlier}."


def _require_scripts(path: Path, stored: Manifest) -> None:
    """Raise BadInput if all the sweep's scripts are missing, as from another working directory."""
    scripts = [file for file in stored.files if file.endswith(CODE_SUFFIXES)]
    if scripts and not any(Path(script).exists() for script in scripts):
        raise BadInput(
            f"The sweep in {path} ran {scripts[0]}, which is not here. Resume it from the folder "
            "where it ran. `autotune report` shows it from anywhere."
        )


def _renew_manifest(path: Path, stored: Manifest, request: Request) -> None:
    """Bring a resumed sweep's manifest up to this request's axes and this release's terms."""
    current = _new_manifest(request, later_fields(stored))
    renewed = replace(
        stored,
        identity=current.identity,
        declined_axes=current.declined_axes,
        recipe_fields=current.recipe_fields,
        conditions=stored_conditions(path, stored),
    )
    if renewed != stored:
        write_manifest(path, renewed)


def set_aside(path: Path, stored: Manifest, also: Sequence[str] = ()) -> Path:
    """Move the sweep and what is named in `also` into a subfolder, and return that.

    The manifest stays, so that a move which is interrupted can go on.
    """
    earlier = path / EARLIER / slug(stored.id)[:8]
    try:
        earlier.mkdir(parents=True, exist_ok=True)
        for name in (MANIFEST, CONFIG):
            if (path / name).exists():
                shutil.copyfile(path / name, earlier / name)
        for name in (*also, *RESULT_FILES, REPORT, LOST_TIME, TRIALS, f"{STUDY}-journal", STUDY):
            if name != CONFIG and (path / name).exists():
                (path / name).rename(earlier / name)
    except OSError as error:
        raise AutotuneError(
            f"The stored trials cannot be moved to {earlier}: {error.strerror}."
        ) from error
    return earlier
