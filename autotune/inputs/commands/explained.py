"""Load what `explain` is asked about: our own settings, the user's command or its config file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.frameworks.legality import adjusted
from autotune.frameworks.transformers.keys import TOOLS, TRL
from autotune.inputs.commands.documents import read_config
from autotune.inputs.commands.request import CommandSettings
from autotune.inputs.commands.shell_script import is_shell_script
from autotune.inputs.commands.stack import Stack
from autotune.inputs.commands.stacks import unrun_stack
from autotune.inputs.commands.torchtitan.config import CONFIG_FILE
from autotune.inputs.commands.words import parse_command
from autotune.inputs.config.axes import AUTO, as_list
from autotune.inputs.config.request import load_request
from autotune.inputs.files import exists, read_mapping, user_path
from autotune.inputs.logs.crash import Crash
from autotune.inputs.logs.crash_device import assumed_cluster
from autotune.inputs.machine import host
from autotune.inputs.suffixes import YAML_SUFFIXES
from autotune.schema.environment import EXPANDABLE_SEGMENTS_KEY, states_expandable_segments
from autotune.schema.errors import BadInput
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from autotune.schema.request import Request

CONFIG_SUFFIXES = (*YAML_SUFFIXES, ".json")
LOG_SUFFIXES = (".log", ".out", ".err", ".txt")


@dataclass(frozen=True)
class Explained:
    """This is the run to explain."""

    request: Request
    recipe: Recipe | None = None
    """The user's own recipe. Without one, the request's axes state it."""
    stack: Stack | None = None
    """The stack of the user's command or config file, which can edit it."""
    sets_expandable_segments: bool = False
    """Whether the user's own words turn expandable segments on."""


def load_explained(
    words: Sequence[str],
    command: Sequence[str] | None,
    config_dir: Path | None,
    crash: Crash | None,
) -> Explained:
    """Return the run that the words and the command describe. A crash may stand for `cluster=`."""
    _refuse_a_bare_log(words)
    notes: list[str] = []
    if command is None:
        words, command = _with_config_as_command(words, notes, has_crashed=bool(crash))
    if crash and command is None and not (_saved_path(words) or _sets(words, "model", "baseline")):
        raise BadInput(
            "--log needs the run that crashed. Add its command after --, its config file, or "
            "settings such as model=llama3-8b recipe.micro_batch=4."
        )

    devices = None
    assumed: list[str] = []
    if crash and not _names_a_cluster(words) and not crash.is_on_the_host and not host.gpus():
        cluster_words = assumed_cluster(crash)
        # The user's own `cluster.memory` comes later, and so holds.
        first = 1 if _saved_path(words) else 0
        words = [*words[:first], *cluster_words, *words[first:]]
        assumed += cluster_words
        # Only the ranks that failed need have written, and nodes have a power of two.
        devices = 1 << (crash.least_ranks - 1).bit_length()
    try:
        if command is None:
            explained = _of_settings(words, config_dir, devices, has_crashed=crash is not None)
        else:
            explained = _of_command(words, command, config_dir, devices)
    except BadInput as error:
        if not assumed:
            raise
        raise BadInput(f"{error} {_assumed_note(assumed)}") from error

    request = explained.request
    if assumed:
        command_has_devices = explained.stack is not None and explained.stack.read().devices
        if not (command_has_devices or _sets(words, "cluster.devices")):
            assumed.append(f"cluster.devices={devices}")
        notes.append(_assumed_note(assumed))
    return replace(explained, request=replace(request, notes=(*notes, *request.notes)))


def split_off_log(words: Sequence[str], log: Path | str | None) -> tuple[list[str], str | None]:
    """Return the settings and the crash's log, which `log=FILE` names as well as --log does."""
    logs = [word.removeprefix("log=") for word in words if word.startswith("log=")]
    if log is not None:
        logs.append(str(log))
    if len(logs) > 1:
        raise BadInput(
            f"`explain` takes one log, but {' and '.join(logs)} are named. "
            "To join them: cat FILE... | autotune explain --log - ..."
        )
    return [word for word in words if not word.startswith("log=")], next(iter(logs), None)


def _assumed_note(words: Sequence[str]) -> str:
    return f"{' '.join(words)} is assumed from the log. If the run had other GPUs, name them so."


def _of_settings(
    words: Sequence[str], config_dir: Path | None, devices: int | None, *, has_crashed: bool
) -> Explained:
    if devices and not _sets(words, "cluster.devices"):
        words = [*words, f"cluster.devices={devices}"]
    request = load_request(words, config_dir=config_dir, one_recipe=True, reads_text=False)
    is_the_baselines = has_crashed and _sets(words, "baseline") and not _sets(words, "recipe")
    is_set = _sets(words, EXPANDABLE_SEGMENTS_KEY) and request.problem.framework.expandable_segments
    return Explained(request, request.baseline if is_the_baselines else None, None, is_set)


def _of_command(
    words: Sequence[str], command: Sequence[str], config_dir: Path | None, devices: int | None
) -> Explained:
    settings = CommandSettings(words, parse_command(command), config_dir)
    for key, value in settings.typed.values.items():
        if key.startswith("recipe.extra."):
            raise BadInput(f"`explain` does not estimate {key}. Change that key in your command.")
        if key.startswith("recipe.") and (value == AUTO or len(as_list(value)) > 1):
            raise BadInput(f"{key} needs one value here. `sweep` and `plan` search.")
    stack = unrun_stack(settings.command)
    request = settings.explained_request(stack, devices)
    assert request.baseline is not None, "a command is its own baseline"
    recipe = replace(request.baseline, extra=())
    typed = {
        field: values[0]
        for field in RECIPE_FIELDS
        if f"recipe.{field}" in settings.typed.values and (values := request.axes[field])
    }
    if typed:
        recipe = adjusted(request.problem, recipe, typed)
    is_set = _sets(words, EXPANDABLE_SEGMENTS_KEY) or bool(
        states_expandable_segments(settings.command.program_environment)
    )
    is_on = request.problem.framework.expandable_segments
    return Explained(request, recipe, stack, is_set and is_on)


def _with_config_as_command(
    words: Sequence[str], notes: list[str], *, has_crashed: bool
) -> tuple[Sequence[str], Sequence[str] | None]:
    """Return the other words and the command that runs a tool's config, if a word names one."""
    # A baseline only gives the job, unless it is all that can stand for a run that crashed.
    names = [word.removeprefix("baseline=") for word in words]
    has_other_run = _sets(words, "framework") or _saved_path(words)
    for index, name in enumerate(names):
        if exists(user_path(name)) and (command := _command_that_runs(user_path(name))):
            if name != words[index] and (has_other_run or not has_crashed):
                if not (has_crashed or has_other_run or _sets(words, "recipe")):
                    notes.append(
                        f"baseline= gives only the job here. To explain the recipe in {name}, "
                        "name the file without baseline=."
                    )
                continue
            if command[0] == TRL.name:
                notes.append(f"{name} is read as for `trl sft`. Give any other command after --.")
            return [*words[:index], *words[index + 1 :]], command
    return words, None


def _command_that_runs(path: Path) -> list[str] | None:
    """Return the command for a launch script or a tool's config, or None for any other file."""
    if not path.is_file():
        return None
    if path.suffix.lower() == ".toml":
        return ["python", "-m", "torchtitan.train", f"--{CONFIG_FILE}={path}"]
    if is_shell_script(path):
        return ["bash", str(path)]
    if path.suffix.lower() not in CONFIG_SUFFIXES:
        return None
    document = read_config(path)
    if "recipe" in document:
        return None
    tools = (tool for tool in TOOLS.values() if not document.keys().isdisjoint(tool.marks))
    return next(([tool.programs[0], "--config", str(path)] for tool in tools), None)


def _refuse_a_bare_log(words: Sequence[str]) -> None:
    for word in words:
        if "=" not in word and (word == "-" or word.lower().endswith(LOG_SUFFIXES)):
            raise BadInput(f"{word} is not a setting. If it is a crash's log, write --log {word}.")


def _names_a_cluster(words: Sequence[str]) -> bool:
    if any(word.startswith(("cluster=", "cluster.device=", "experiment=")) for word in words):
        return True
    saved = _saved_path(words)
    if saved is None:
        return False
    return saved.is_dir() or not read_mapping(saved).keys().isdisjoint(("cluster", "defaults"))


def _saved_path(words: Sequence[str]) -> Path | None:
    """Return the config or the sweep's folder that the first word names, if it names one."""
    return Path(words[0]) if words and words[0] and exists(Path(words[0])) else None


def _sets(words: Sequence[str], *keys: str) -> bool:
    """Return whether a word sets one of these keys, or a key below one."""
    prefixes = tuple(key + mark for key in keys for mark in "=.")
    return any(word.lstrip("+").startswith(prefixes) for word in words)
