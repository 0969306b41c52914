"""A handout is one run that someone else is to start. Its record lies in the run's folder."""

import os
import shlex
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from autotune.schema.errors import BadInput
from autotune.schema.sweep_files import FIRST_RUN, TRIALS
from autotune.schema.template import Command
from autotune.storage.conditions import Conditions
from autotune.storage.files import write_text
from autotune.tuning.handout.script import SCRIPT, run_script

RECORD = "handout.json"
ASKED_FIRST_RUN = f"{FIRST_RUN}.asked"
"""A first run has this folder until it is told, so that a sweep's own never meets it."""


@dataclass(frozen=True, kw_only=True)
class TypedCommand:
    """This is what was typed to `ask`, from which a first run's sweep is begun when it is told."""

    settings: list[str]
    words: list[str]
    config_dir: str | None
    conditions: Conditions
    """Those of the machine that asked. The one that tells may have other variables."""


@dataclass(frozen=True, kw_only=True)
class Handout:
    """A handout is a trial that has been asked for."""

    number: int
    token: str
    """The run prints this, which tells its log from that of any other."""
    command: str
    """The trial's own command, as a sweep would run it."""
    line: str
    """That command under the run's script, as `ask` prints it."""
    working_folder: str
    nodes: int | None = None
    """The nodes that run it, which are not known before a first run."""
    first_run_of: TypedCommand | None = None
    is_told: bool = False


_HANDOUT = TypeAdapter(Handout)


def write_handout(
    folder: Path,
    number: int,
    command: Command,
    *,
    nodes: int | None = None,
    first_run_of: TypedCommand | None = None,
) -> Handout:
    """Add the script and the record to a run's folder, which has the run's own files."""
    token = uuid.uuid4().hex[:8]
    script = run_script(folder, number, token, os.environ, needs_hook=first_run_of is not None)
    write_text(folder / SCRIPT, script)
    variables = [f"{name}={value}" for name, value in command.environment.items()]
    handout = Handout(
        number=number,
        token=token,
        command=str(command),
        line=shlex.join(["bash", str(folder.absolute() / SCRIPT), *variables, *command.words]),
        working_folder=str(Path.cwd()),
        nodes=nodes,
        first_run_of=first_run_of,
    )
    write_text(folder / "command.txt", f"{handout.line}\n")
    _write(folder, handout)
    return handout


def mark_told(folder: Path, handout: Handout) -> None:
    """Note in the run's folder that it is no longer out."""
    _write(folder, replace(handout, is_told=True))


def read_handouts(sweep: Path) -> dict[Path, Handout]:
    """Return the sweep's handouts by their folders. A first run that is out comes last."""
    records = [sweep / FIRST_RUN / RECORD, *sorted((sweep / TRIALS).glob(f"*/{RECORD}"))]
    records.append(sweep / ASKED_FIRST_RUN / RECORD)
    return {path.parent: _read(path) for path in records if path.is_file()}


def _write(folder: Path, handout: Handout) -> None:
    write_text(folder / RECORD, _HANDOUT.dump_json(handout, indent=2).decode() + "\n")


def _read(path: Path) -> Handout:
    try:
        return _HANDOUT.validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise BadInput(f"{path} is damaged. Remove it, which gives up that trial.") from error
