"""Ask the user's own Python for the config that a torchtitan command would train with."""

import json
import os
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from autotune.inputs.commands.torchtitan import probe
from autotune.inputs.commands.words import PYTHON, UserCommand
from autotune.inputs.files import exists
from autotune.inputs.shell.unresolved import as_the_shell_sees, shown
from autotune.schema.errors import BadInput

TIMEOUT_S = 300
QUOTED_LINES = 8
ENVIRONMENT_RUNNERS = ("uv", "conda", "mamba", "micromamba", "poetry", "pixi", "pdm")
# Reading a config needs no download and no tracker.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


class _Answer(NamedTuple):
    config: dict[str, Any]
    change_times: dict[str, int | None]
    """When each of the user's modules that it imported was last changed."""


# Importing torchtitan takes many seconds, and a sweep asks often.
_answers: dict[str, _Answer] = {}


def resolved_config(command: UserCommand) -> dict[str, Any]:
    """Return the config with the command's flags applied, or raise BadInput."""
    known = known_variables(command)
    environment = {**os.environ, **known, **OFFLINE}
    python = python_of(command, environment.get("PATH"))
    arguments = [shown(word) for word in command.arguments if as_the_shell_sees(word) != ""]
    key = json.dumps([python, arguments, known, environment.get("PYTHONPATH"), str(Path.cwd())])
    answer = _answers.get(key)
    if answer is None or answer.change_times != _change_times(list(answer.change_times)):
        document = _ask(python, arguments, environment)
        answer = _answers[key] = _Answer(document["config"], _change_times(document["files"]))
    return answer.config


def known_variables(command: UserCommand) -> dict[str, str]:
    """Return the variables that the command sets, without those that only a run could tell."""
    stated = command.program_environment
    variables = {name: as_the_shell_sees(value) for name, value in stated.items()}
    return {name: value for name, value in variables.items() if value is not None}


def _ask(python: list[str], arguments: list[str], environment: dict[str, str]) -> Any:
    failure = (
        f"`{shlex.join(python)}` could not load the torchtitan config `{shlex.join(arguments)}`"
    )
    advice = "Run autotune where this command works, since the config is Python code."
    try:
        done = subprocess.run(
            [*python, "-B", "-c", Path(probe.__file__).read_text(), *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except OSError as error:
        raise BadInput(f"{failure}: {error.strerror}. {advice}") from error
    except subprocess.TimeoutExpired as error:
        raise BadInput(f"{failure} within {TIMEOUT_S} s. {advice}") from error
    with suppress(ValueError):
        return json.loads(done.stdout.rpartition(probe.MARKER)[2].partition("\n")[0])
    lines = (done.stderr.strip() or done.stdout.strip()).splitlines()
    # Of a traceback, only the last line tells the user anything.
    is_traceback = any(line.startswith("Traceback") for line in lines)
    reason = " ".join(" ".join(lines[-1:] if is_traceback else lines[-QUOTED_LINES:]).split())
    raise BadInput(f"{failure}. It said: {reason.rstrip('.') or 'nothing'}. {advice}")


def python_of(command: UserCommand, search_path: str | None) -> list[str]:
    """Return the words that start the Python in which the command's ranks would run."""
    start = list(command.start)
    is_in_runner = bool(start) and Path(start[0]).name in ENVIRONMENT_RUNNERS
    for index, word in enumerate(start):
        name = Path(word).name
        if PYTHON.fullmatch(name):
            return [*start[:index], word] if is_in_runner else [word]
        if name == command.launcher and is_in_runner:
            return [*start[:index], "python"]
        if name == command.launcher and (launcher := shutil.which(word, path=search_path)):
            return [_interpreter_of(Path(launcher))]
    return ["python3"]


def _interpreter_of(launcher: Path) -> str:
    """Return the Python on a launcher's first line, or else the one beside it."""
    with suppress(OSError), launcher.open("rb") as file:
        named = file.readline(1000).decode(errors="replace").removeprefix("#!").split()
        if named and PYTHON.fullmatch(Path(named[-1]).name):
            return named[-1]
    beside = launcher.with_name("python")
    return str(beside) if exists(beside) else "python3"


def _change_times(paths: list[str]) -> dict[str, int | None]:
    return {path: Path(path).stat().st_mtime_ns if exists(Path(path)) else None for path in paths}
