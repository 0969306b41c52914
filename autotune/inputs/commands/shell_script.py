"""Find the command that trains, which the user typed or which their shell script would run."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.words import UserCommand, flag_spans, flag_values, parse_command
from autotune.inputs.files import exists, user_path
from autotune.inputs.shell.interpreter import SHELLS, ShellCommand, commands_in
from autotune.inputs.shell.unresolved import is_unresolved, shown
from autotune.inputs.suffixes import CONFIG_SUFFIXES, SHELL_SUFFIXES
from autotune.schema.errors import BadInput

# These are added to a script's arguments, to see whether they reach the command in it.
PROBE_WORDS = ("--autotune-probe", "1")

IsTrainer = Callable[[UserCommand], bool]


@dataclass(frozen=True, kw_only=True)
class TrainerCall:
    """This is the command that trains, and how far the user's own words can change it."""

    command: UserCommand
    script: Path | None = None
    """The shell script that runs it, if there is one."""
    is_editable: bool = True
    """Whether flags that are added to the user's words reach it, after all its others."""
    fixed: frozenset[str] = frozenset()
    """The flags and variables that such a script gives it, so that they cannot be taken away."""
    notes: tuple[str, ...] = ()

    @contextmanager
    def editing(self, draft: Draft) -> Iterator[Draft]:
        """Yield the draft to edit. If no flag gets through, its edits are for the user to make."""
        if self.is_editable:
            yield draft
            return
        inner = Draft(self.command, draft.folder)
        yield inner
        draft.edits += [
            replace(edit, place=str(self.script), is_in_code=True) for edit in inner.edits
        ]

    def require_editable(self) -> None:
        """Raise BadInput if a trial's flags would not reach the command."""
        if not self.is_editable:
            start = shown(shlex.join([*self.command.start, self.command.program]))
            raise BadInput(
                f"A trial cannot change the flags in {self.script}. Give the command that it runs "
                f'after --, as in -- {start} ..., or end that command with "$@" in the script.'
            )


def is_shell_script(path: Path) -> bool:
    """Return whether a file is a shell script, by its suffix or its first line."""
    try:
        with path.open("rb") as file:
            first_line = file.readline(200).decode(errors="replace")
    except (OSError, ValueError):
        return False
    names_a_shell = any(Path(word).name in SHELLS for word in first_line.split())
    has_the_suffix = path.suffix.lower() in SHELL_SUFFIXES
    return has_the_suffix or (first_line.startswith("#!") and names_a_shell)


def trainer_call(command: UserCommand, is_trainer: IsTrainer) -> TrainerCall | None:
    """Return the command, or the one in its shell script, if that is the trainer looked for."""
    words = (*command.start, *command.launcher_options, command.program, *command.arguments)
    index = _script_index(words) if command.launcher is None else None
    if index is None:
        return TrainerCall(command=command) if is_trainer(command) else None

    script, arguments = user_path(words[index]), words[index + 1 :]
    shell_commands = commands_in(script, arguments, command.environment)
    found = _trainings(shell_commands, is_trainer)
    if not found:
        return None
    inner = found[-1]
    with_probe = commands_in(script, (*arguments, *PROBE_WORDS), command.environment)
    probed = _trainings(with_probe, is_trainer)
    is_editable = probed[-1:] == [replace(inner, arguments=(*inner.arguments, *PROBE_WORDS))]
    notes = list(_unresolved_notes(inner, script, _unfollowed(shell_commands)))
    if len(found) > 1:
        notes.append(f"{script} may start {len(found)} different trainings. The last one is read.")
    fixed = _fixed_names(inner, arguments) if is_editable else frozenset()
    return TrainerCall(
        command=replace(inner, variables=(*command.variables, *inner.variables)),
        script=script,
        is_editable=is_editable,
        fixed=fixed,
        notes=tuple(notes),
    )


def _trainings(shell_commands: Sequence[ShellCommand], is_trainer: IsTrainer) -> list[UserCommand]:
    """Return the different commands of a shell script that start the trainer.

    A value that cannot be worked out is marked, as `autotune.inputs.shell.unresolved` describes.
    """
    commands = []
    for shell_command in shell_commands:
        with suppress(BadInput):  # such as `python --version`, which names no program
            commands.append(_user_command(shell_command))
    return list(dict.fromkeys(filter(is_trainer, commands)))


def _script_index(words: Sequence[str]) -> int | None:
    """Return the place of the script in `./train.sh`, `bash train.sh` or `srun bash train.sh`."""
    for index, word in enumerate(words):
        follows_a_shell = any(Path(earlier).name in SHELLS for earlier in words[:index])
        if follows_a_shell and not word.startswith("-"):
            return index
        if (index == 0 or words[0] == "srun") and is_shell_script(user_path(word)):
            return index
    return None


def _user_command(shell_command: ShellCommand) -> UserCommand:
    words = [f"{name}={value}" for name, value in shell_command.environment.items()]
    command = parse_command([*words, *_as_seen_from_here(shell_command)])
    # In `torchrun $OPTIONS train.py`, options that are not known must not pass for the program.
    while is_unresolved(command.program) and not command.program.endswith(".py"):
        if not any(word.endswith(".py") or word == "-m" for word in command.arguments):
            break
        before = (*command.variables, *command.start, *command.launcher_options)
        command = parse_command([*before, *command.arguments])
    return command


def _as_seen_from_here(command: ShellCommand) -> Iterator[str]:
    """Yield the command's words, with the paths among them made to hold outside its folder."""
    is_elsewhere = command.folder != str(Path.cwd())
    for word in command.words:
        flag, sign, value = word.rpartition("=")
        is_a_path = "/" in value or value.lower().endswith((*CONFIG_SUFFIXES, ".py"))
        if is_elsewhere and is_a_path and exists(Path(command.folder, value)):
            value = str(Path(command.folder, value))
        yield flag + sign + value


def _unfollowed(commands: Sequence[ShellCommand]) -> list[str]:
    """Return each change of folder and each `source` that could not be followed."""
    names = ("cd", "pushd", "source", ".")
    phrases = (shown(" ".join(command.words)) for command in commands if command.words[0] in names)
    return list(dict.fromkeys(phrases))


def _fixed_names(inner: UserCommand, passed: Sequence[str]) -> frozenset[str]:
    names = [name for name, _ in flag_spans(inner.arguments)]
    for name in flag_values(passed):
        if name in names:
            names.remove(name)
    return frozenset({*names, *inner.environment})


def _unresolved_notes(command: UserCommand, script: Path, unfollowed: list[str]) -> Iterator[str]:
    phrases = list(unfollowed)
    for words in (command.launcher_options, command.arguments):
        spans = [span for _, span in flag_spans(words)]
        leading = slice(0, spans[0].start if spans else None)
        for span in (leading, *spans):
            if any(map(is_unresolved, words[span])):
                phrases.append(shown(" ".join(words[span])))
    if phrases:
        yield f"{script} is read and not run, so these are not resolved: {', '.join(phrases)}."
