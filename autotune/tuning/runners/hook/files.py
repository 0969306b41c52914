"""Copy the hook to where every node can read it, and tell it what a trial asks."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import resources
from pathlib import Path

from autotune.frameworks.launch import as_json
from autotune.inputs.commands.draft import HOOK_ARGUMENTS
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.reports import LongestRows
from autotune.schema.sweep_files import HOOK, HOOK_PACKAGE, SCRATCH
from autotune.schema.template import Command

TRIAL_VARIABLE, ARGUMENTS_VARIABLE = "PYTHON_AUTOTUNE_TRIAL", "PYTHON_AUTOTUNE_ARGUMENTS"
TRIAL_FILE, REPORTS = "hook.json", "reports"
CACHE = "cache"


def copy_hook(sweep: Path) -> Path:
    """Put the hook in the sweep's folder, and return the folder for PYTHONPATH."""
    folder = (sweep / HOOK).absolute()
    if os.pathsep in str(folder):
        raise BadInput(
            f"{folder} has a '{os.pathsep}', so it cannot be on PYTHONPATH. Choose another out=."
        )
    trainers = Path(str(resources.files("autotune.trainers")))
    sources = [*(trainers / "attach").glob("*.py"), trainers / "meter.py", trainers / "probe.py"]
    try:
        (folder / HOOK_PACKAGE / "attach").mkdir(parents=True, exist_ok=True)
        for source in sources:
            is_loader = source.name == "sitecustomize.py"
            target = source.name if is_loader else HOOK_PACKAGE / source.relative_to(trainers)
            shutil.copy2(source, folder / target)
    except OSError as error:
        raise AutotuneError(f"{folder} cannot be written: {error.strerror}.") from error
    return folder


def hooked(
    command: Command,
    hook: Path,
    folder: Path,
    *,
    steps: int,
    times_any_loop: bool,
    output_folders: Sequence[str] = (),
    longest_rows: LongestRows | None = None,
    sets_arguments: bool = False,
) -> tuple[Command, dict[str, str]]:
    """Return the command with the hook in it, and the file that it expects in the run's folder."""
    folder = folder.absolute()
    trial = {
        "reports": str(folder / REPORTS),
        "scratch": str(folder / SCRATCH),
        "cache": str(hook / CACHE),
        "steps": steps,
        "output_folders": list(output_folders),
        "times_any_loop": times_any_loop,
        "longest_rows": asdict(longest_rows) if longest_rows else None,
    }
    users_path = {**os.environ, **command.environment}.get("PYTHONPATH")
    environment = {
        **command.environment,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(hook), users_path])),
        TRIAL_VARIABLE: str(folder / TRIAL_FILE),
    }
    if sets_arguments:
        environment[ARGUMENTS_VARIABLE] = str(folder / HOOK_ARGUMENTS)
    return replace(command, environment=environment), {TRIAL_FILE: as_json(trial)}
