"""Write a sweep's lessons as a cluster file and a framework profile, for later plans."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from pydantic import TypeAdapter, ValidationError

from autotune.inputs.config.frameworks import named_framework
from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.values import escaped
from autotune.inputs.files import read_mapping
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.framework import Framework
from autotune.schema.lesson import Lesson
from autotune.schema.result import SweepResult
from autotune.storage.cluster_file import cluster_yaml
from autotune.storage.files import write_text
from autotune.storage.manifest import RESULT

LEARNED = Path("learned")  # within the sweep's folder. It serves as a --config-dir
PROFILE_NAME = "learned"
CLUSTER_FILE = LEARNED / "cluster.yaml"
PROFILE_FILE = LEARNED / "framework" / f"{PROFILE_NAME}.yaml"
HEADER = (
    "# Written by `autotune sweep`, which inferred this from its trials and did not measure it:"
)


def write_learned(folder: Path, result: SweepResult) -> None:
    """Write the files that the lessons call for, and remove those that they no longer do."""
    problem = result.problem
    of_cluster = {key: value for lesson in result.lessons for key, value in lesson.cluster.items()}
    of_framework = {
        key: value for lesson in result.lessons for key, value in lesson.framework.items()
    }
    cluster_text = profile_text = None
    if of_cluster or of_framework:  # the profile's figures hold only with this cluster's
        lessons = [lesson for lesson in result.lessons if lesson.cluster]
        cluster_text = _comments(lessons) + cluster_yaml(problem.cluster.with_rates(of_cluster))
    if of_framework:
        lessons = [lesson for lesson in result.lessons if lesson.framework]
        profile_text = _comments(lessons) + _profile_yaml(problem.framework, of_framework)
    _replace_ours(folder / CLUSTER_FILE, cluster_text)
    _replace_ours(folder / PROFILE_FILE, profile_text)


def learned_files(folder: Path) -> list[Path]:
    """Return those of the two files that a sweep has written in this folder."""
    return [folder / name for name in (CLUSTER_FILE, PROFILE_FILE) if _is_ours(folder / name)]


def stored_lessons(folder: Path) -> tuple[Lesson, ...]:
    """Return the lessons in the sweep's stored result, or none if it has no such result."""
    try:
        stored = read_mapping(folder / RESULT).get("lessons", [])
        return TypeAdapter(tuple[Lesson, ...]).validate_python(stored)
    except (BadInput, ValidationError):
        return ()


def _comments(lessons: Sequence[Lesson]) -> str:
    sentences = [lesson.sentence for lesson in lessons] or [f"only what {PROFILE_FILE} says"]
    return "".join([f"{HEADER}\n", *(f"# - {sentence}\n" for sentence in sentences)])


def _profile_yaml(framework: Framework, changes: Mapping[str, Any]) -> str:
    """Return a profile that extends the sweep's, or states it whole if that is not one of ours."""
    if framework == named_framework(framework.name, find_presets()):
        section = {"extends": framework.name, **changes}
    else:
        section = asdict(replace(framework, aliases=(), **changes))
    return OmegaConf.to_yaml(escaped(section))


def _replace_ours(path: Path, text: str | None) -> None:
    """Write the file, or remove it if there is no text. One that is the user's own is left."""
    if path.exists() and not _is_ours(path):
        return
    try:
        if text is None:
            if path.exists():
                path.unlink()
            return
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AutotuneError(f"{path} cannot be written: {error.strerror}.") from error
    write_text(path, text)


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(HEADER.encode())
