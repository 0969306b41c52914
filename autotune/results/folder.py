"""A sweep's folder. One driver holds it at a time, and only the sweep that made it may write to it."""

import fcntl
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from autotune.inputs.baseline import BEST_CONFIG
from autotune.inputs.files import read_mapping, user_path
from autotune.inputs.history import RUN_TABLE
from autotune.inputs.request import CONFIG, to_config
from autotune.results.files import write_json, write_text, write_yaml
from autotune.results.identity import Identity, differences, fingerprint, identity_of
from autotune.results.run_table import run_table
from autotune.schema.errors import BadInput
from autotune.schema.request import Request
from autotune.schema.result import BEST_RUN, SweepResult

FORMAT = 1
SWEEPS = Path("sweeps")

MANIFEST = "sweep.json"
STUDY = "study.db"
RESULT = "result.json"
REPORT = "report.html"
RESULT_FILES = (CONFIG, RESULT, RUN_TABLE, BEST_CONFIG, BEST_RUN)


@dataclass(frozen=True)
class Folder:
    path: Path
    sweep_id: str  # ties the folder to its runs in MLflow, wherever it is moved

    @property
    def study_path(self) -> Path:
        return self.path / STUDY

    @property
    def result_files(self) -> list[Path]:
        return [self.path / name for name in (*RESULT_FILES, REPORT) if (self.path / name).exists()]

    def write_config(self, request: Request) -> None:
        write_yaml(self.path / CONFIG, {**to_config(request), "out": None})

    def write_result(self, result: SweepResult) -> None:
        write_json(self.path / RESULT, result.to_json())
        if result.trials:
            write_text(self.path / RUN_TABLE, run_table(result))
        if (best := result.best) is not None:
            write_yaml(self.path / BEST_CONFIG, to_config(result.request.pinned_to(best.recipe, best.model)))
            if result.request.is_native:
                write_json(self.path / BEST_RUN, result.request.run(best.recipe, best.model).to_json())


def folder_path(request: Request) -> Path:
    name = re.sub(r"[^\w.-]+", "-", request.problem.model.name.lower()).strip(".-")[:64] or "model"
    return user_path(request.out) if request.out else SWEEPS / f"{name}-{fingerprint(identity_of(request))}"


@contextmanager
def open_folder(request: Request) -> Iterator[Folder]:
    path, identity = folder_path(request), identity_of(request)
    with _locked(path):
        folder = Folder(path, _resume(path, identity) if (path / MANIFEST).exists() else _claim(path, identity))
        folder.write_config(request)
        yield folder


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / ".lock").open("w")
    except OSError as error:
        raise BadInput(f"out={path} cannot be written: {error.strerror}. Choose another folder.") from error
    with lock:  # the system lets go of it however this process ends
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise BadInput(f"Another sweep is running in {path}. Wait for it, or choose another out=.") from error
        except OSError as error:
            raise BadInput(
                f"out={path} is on a file system without locks ({error.strerror}). Choose another."
            ) from error
        yield


def _claim(path: Path, identity: Identity) -> str:
    if taken := [name for name in (*RESULT_FILES, STUDY) if (path / name).exists()]:
        raise BadInput(f"out={path} is not a sweep's folder, and its {taken[0]} would be overwritten. Choose another.")
    sweep_id = uuid.uuid4().hex
    write_json(path / MANIFEST, {"format": FORMAT, "id": sweep_id, "identity": identity})
    return sweep_id


def _resume(path: Path, identity: Identity) -> str:
    sweep_id, stored = read_manifest(path, way_out="Choose another out=.")
    if changes := differences(stored, identity):
        raise BadInput(f"{path} holds a different sweep: {'; '.join(changes)}. Choose another out=.")
    return sweep_id


def read_manifest(path: Path, *, way_out: str) -> tuple[str, Identity]:
    """The id and the identity of the sweep in a folder."""
    match read_mapping(path / MANIFEST):
        case {"format": int(found)} if found > FORMAT:
            raise BadInput(f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade autotune.")
        case {"id": str(sweep_id), "identity": dict(stored)}:
            return sweep_id, stored
    raise BadInput(f"{path / MANIFEST} is not a sweep's manifest. {way_out}")
