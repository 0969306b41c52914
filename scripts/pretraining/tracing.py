"""Start a process that traces some runs, each with the command that `export` writes for it."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from autotune.frameworks.targets import target_named
from autotune.schema.run import Run

ROOT = Path(__file__).parents[2]
IMPORT_PATHS = (ROOT / "scripts", ROOT / "tests", ROOT / ".venv/targets")
RESULT = "traced.json"


class RankLaunch(TypedDict):
    """What one rank of a framework is started with."""

    arguments: list[str]
    environment: dict[str, str]
    folder: str
    """It holds the export's files, and gets the rank's log and its result."""


class Traced(NamedTuple):
    """A rank's allocated memory in its second step. The first lacks the optimizer's state."""

    peak_bytes: int
    between_steps_bytes: int
    at_peak: dict[str, int]
    """The bytes of each kind of tensor, which is named by its operator, shape and dtype."""


def trace(target: str, ranks: Sequence[tuple[Run, int]]) -> list[Traced | None]:
    """Return the memory of some ranks, each given as a run and a number. None is a failure."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(len(ranks))]
        launches = [
            _launch(target, run, rank, folder)
            for (run, rank), folder in zip(ranks, folders, strict=True)
        ]
        subprocess.run(
            [sys.executable, "-m", "pretraining.ranks", target],
            input=json.dumps(launches),
            text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, IMPORT_PATHS))},
            check=True,
        )
        return [_result(folder / RESULT) for folder in folders]


def _result(path: Path) -> Traced | None:
    return Traced(*json.loads(path.read_text())) if path.exists() else None


def _launch(target: str, run: Run, rank: int, folder: Path) -> RankLaunch:
    launch = target_named(target).export(run)
    folder.mkdir()
    for name, text in launch.files.items():
        (folder / name).write_text(text)
    place = {"WORLD_SIZE": str(run.problem.cluster.devices), "RANK": str(rank), "LOCAL_RANK": "0"}
    return RankLaunch(
        arguments=launch.arguments(folder),
        environment=launch.environment | place,
        folder=str(folder),
    )
