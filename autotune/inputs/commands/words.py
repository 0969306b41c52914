"""Split the user's command into its variables, its launcher and the program that trains."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from autotune.inputs.suffixes import PROGRAM_SUFFIXES, SHELL_SUFFIXES, YAML_SUFFIXES
from autotune.schema.errors import BadInput
from autotune.schema.template import ASSIGNMENT
from autotune.schema.trainer import TrainerSettings

PYTHON = re.compile(r"python[\d.]*")
LAUNCHER_BY_MODULE = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
# These options take no value, so the word after one of them may be the program.
SWITCHES_BY_LAUNCHER = {
    "torchrun": {"m", "module", "standalone", "no_python", "run_path", "use_env"},
    "accelerate": {
        *("m", "module", "no_python", "cpu", "multi_gpu", "tpu", "debug", "q", "quiet"),
        *("use_deepspeed", "use_fsdp", "use_megatron_lm", "use_parallelism_config"),
        *("same_network", "enable_cpu_affinity", "dynamo_use_fullgraph", "dynamo_use_dynamic"),
    },
    "deepspeed": {
        *("module", "no_python", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi"),
        *("save_pid", "bind_cores_to_rank", "elastic_training", "q", "quiet"),
    },
}
PYTHON_OPTIONS_WITH_A_VALUE = ("-W", "-X")
TOOLS = ("trl", "axolotl", "llamafactory-cli", "lmf", "swift")
NEGATIVE_NUMBER = re.compile(r"-[\d.]")


@dataclass(frozen=True, kw_only=True)
class UserCommand:
    """This is the command after `--`. Its parts, in the order of the fields, are all its words."""

    variables: tuple[str, ...] = ()
    """The NAME=value words at its start."""
    start: tuple[str, ...] = ()
    """The words that start the launcher or Python, such as `srun accelerate launch`."""
    launcher_options: tuple[str, ...] = ()
    program: str
    """The script, the module or the tool that trains."""
    arguments: tuple[str, ...] = ()
    launcher: str | None = None
    """It is torchrun, accelerate or deepspeed, if one of them starts the program."""

    @property
    def words(self) -> tuple[str, ...]:
        """All the words, as the user typed them."""
        launch = (*self.start, *self.launcher_options)
        return (*self.variables, *launch, self.program, *self.arguments)

    @property
    def environment(self) -> dict[str, str]:
        """The variables that the command sets, by their names."""
        return dict(word.split("=", 1) for word in self.variables)

    @property
    def program_environment(self) -> dict[str, str]:
        """Those variables, and on top of them the ones that an `env` before the program sets."""
        words = self.words[len(self.variables) :]
        environment = self.environment
        # Before an unknown launcher, such as bash, `env` itself counts as the program.
        for index, word in enumerate(self.start or (self.program,)):
            if Path(word).name == "env":
                assignments = takewhile(ASSIGNMENT.match, words[index + 1 :])
                environment |= dict(assignment.split("=", 1) for assignment in assignments)
        return environment

    @property
    def name(self) -> str:
        """The program without its folder."""
        return Path(self.program).name

    @property
    def title(self) -> str:
        """What to call it: its name, or that of the script which a shell is given."""
        scripts = [word for word in self.arguments[:1] if word.lower().endswith(SHELL_SUFFIXES)]
        return Path(scripts[0]).name if scripts else self.name


def parse_command(words: Sequence[str]) -> UserCommand:
    """Return the command's parts. An unknown launcher, such as `bash`, counts as the program."""
    count = next((index for index, word in enumerate(words) if not ASSIGNMENT.match(word)), None)
    if count is None:
        raise BadInput("Name your training command after --, such as: -- python train.py")
    variables, rest = tuple(words[:count]), tuple(words[count:])
    launcher, options_index = _find_launcher(rest)
    program_index = _after_options(rest, options_index, launcher) if launcher else options_index
    if program_index >= len(rest):
        raise BadInput(f"`{shlex.join(words)}` names no script to run.")
    return UserCommand(
        variables=variables,
        start=rest[:options_index],
        launcher_options=rest[options_index:program_index],
        program=rest[program_index],
        arguments=rest[program_index + 1 :],
        launcher=launcher,
    )


def command_of(trainer: TrainerSettings) -> UserCommand:
    """Return the command that the settings of `trainer=attached` hold."""
    return parse_command(shlex.split(trainer.command or ""))


def is_flag(word: str) -> bool:
    """Return whether the word names an option, and is not a value."""
    return word.startswith("-") and not NEGATIVE_NUMBER.match(word)


def flag_name(word: str) -> str:
    """Return a flag's name with underscores, so that --micro-batch=2 gives micro_batch."""
    return word.lstrip("-").partition("=")[0].replace("-", "_")


def flag_spans(words: Sequence[str]) -> list[tuple[str, slice]]:
    """Return each flag's name, with the place of its own word and of the values that follow it."""
    starts = [index for index, word in enumerate(words) if is_flag(word)]
    spans = []
    for start, next_start in zip(starts, [*starts[1:], len(words)], strict=False):
        end = start + 1 if "=" in words[start] else next_start
        # In `axolotl train --seed 1 a.yaml`, the file is not a second value.
        if end > start + 2 and words[end - 1].lower().endswith(YAML_SUFFIXES):
            end -= 1
        spans.append((flag_name(words[start]), slice(start, end)))
    return spans


def flag_values(words: Sequence[str]) -> dict[str, list[str]]:
    """Return each flag's values by its name. A switch has none, and a repeated flag its last."""
    values = {}
    for name, span in flag_spans(words):
        flag, *following = words[span]
        values[name] = [flag.partition("=")[2]] if "=" in flag else following
    return values


def typed_values(texts: Sequence[str]) -> Any:
    """Return what the words after a flag stand for. A switch is true, and several are a list."""
    values = [typed_value(text) for text in texts]
    return values if len(values) > 1 else next(iter(values), True)


def typed_value(text: str) -> Any:
    """Return the number, the truth value or the JSON that a word stands for, or else the word."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _find_launcher(words: Sequence[str]) -> tuple[str | None, int]:
    """Return the launcher and the index of its options, or else None and the program's index."""
    names = [Path(word).name for word in words]
    # What follows a script are its own arguments.
    end = next((i for i, name in enumerate(names) if name.endswith(PROGRAM_SUFFIXES)), len(names))
    # A word after a flag may be its value, as in `conda run -n trl python train.py`.
    for index in sorted(range(end), key=lambda index: index > 0 and is_flag(words[index - 1])):
        name = names[index]
        if name in TOOLS:
            return None, index
        if name in ("torchrun", "deepspeed"):
            return name, index + 1
        if name == "accelerate" and tuple(words[index + 1 : index + 2]) == ("launch",):
            return name, index + 2
        if PYTHON.fullmatch(name):
            return _after_python(words, index + 1)
    return None, 0


def _after_python(words: Sequence[str], index: int) -> tuple[str | None, int]:
    while index < len(words) and is_flag(words[index]):
        index += 2 if words[index] in PYTHON_OPTIONS_WITH_A_VALUE else 1
    if index < len(words) and words[index] in LAUNCHER_BY_MODULE:
        return LAUNCHER_BY_MODULE[words[index]], index + 1
    return None, index


def _after_options(words: Sequence[str], index: int, launcher: str) -> int:
    while index < len(words) and is_flag(words[index]):
        is_alone = "=" in words[index] or flag_name(words[index]) in SWITCHES_BY_LAUNCHER[launcher]
        is_before_a_script = "".join(words[index + 1 : index + 2]).endswith(PROGRAM_SUFFIXES)
        index += 1 if is_alone or is_before_a_script else 2
    return index
