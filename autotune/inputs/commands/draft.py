"""A draft is a copy of the user's command and config files, to which edits are applied."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.frameworks.launch import as_json
from autotune.inputs.commands.documents import Document
from autotune.inputs.commands.words import UserCommand, flag_spans
from autotune.inputs.files import user_path
from autotune.schema.tuned import Edit

HOOK_ARGUMENTS = "arguments-in-code.json"


class Draft:
    """A draft writes nothing. Its `command` expects its `files` in its `folder`.

    Attributes:
        command: The command as it stands.
        edits: The edits to tell the user of. Whoever changes a setting adds to them.
        in_code: The Trainer's arguments that no flag or file can carry, so the hook must set them.
        tuned_training: How the hook knows the training that they are for.
    """

    def __init__(self, command: UserCommand, folder: Path) -> None:
        self.command = command
        self.folder = folder
        self.edits: list[Edit] = []
        self.in_code: dict[str, Any] = {}
        self.tuned_training: dict[str, Any] = {}
        self._documents: dict[str, Document] = {}
        self._new_files: dict[str, str] = {}

    @property
    def files(self) -> dict[str, str]:
        """The text of each copy and of each new file, by its name."""
        files = {name: copy.text for name, copy in self._documents.items()} | self._new_files
        if self.in_code:
            files[HOOK_ARGUMENTS] = as_json({"values": self.in_code, **self.tuned_training})
        return files

    def copy_of(self, path: str) -> Document:
        """Return the copy of a config file. Every word that names the file then names the copy."""
        return self._documents[self._name_of_copy(path)]

    def path_of_copy(self, path: str) -> str:
        """Return where the copy of a config file will be, for another file to name it."""
        return str(self.folder / self._name_of_copy(path))

    def add_file(self, name: str, text: str) -> str:
        """Add a file that the user does not have yet, and return its path."""
        name = self._free_name(name)
        self._new_files[name] = text
        return str(self.folder / name)

    def set_file(self, name: str, text: str) -> None:
        """Add a file of just this name, or replace the one that was added before."""
        self._new_files[name] = text

    def set_flag(self, flag: str, value: Any, old_words: int | None = None) -> None:
        """Give the program a flag, such as --seq-length, in the place where it has it already.

        None removes the flag, and a list gives it that many values, which may be none. Its old
        value is the `old_words` words after it, or by default all up to the next flag.
        """
        arguments = _with_flag(self.command.arguments, flag, value, old_words)
        self.command = replace(self.command, arguments=arguments)

    def set_launcher_flag(self, flag: str, value: Any) -> None:
        """Do what `set_flag` does, to the launcher's options."""
        options = self.command.launcher_options
        # The launcher's -m must stay just before the module.
        end = len(options) - 1 if options[-1:] in (("-m",), ("--module",)) else len(options)
        options = (*_with_flag(options[:end], flag, value), *options[end:])
        self.command = replace(self.command, launcher_options=options)

    def set_variable(self, name: str, value: str) -> None:
        """Give the command an environment variable."""
        variables = self.command.environment | {name: value}
        words = tuple(f"{name}={value}" for name, value in variables.items())
        self.command = replace(self.command, variables=words)

    def _name_of_copy(self, path: str) -> str:
        original = user_path(path)
        for name, document in self._documents.items():
            if document.path == original or str(self.folder / name) == path:
                return name
        name = self._free_name(original.name)
        self._documents[name] = Document(original)
        copy = str(self.folder / name)
        self.command = replace(
            self.command,
            launcher_options=_renamed(self.command.launcher_options, path, copy),
            arguments=_renamed(self.command.arguments, path, copy),
        )
        return name

    def _free_name(self, name: str) -> str:
        """Return the name, with a number if two files from different folders share it."""
        taken = self._documents.keys() | self._new_files.keys()
        return f"{len(taken)}-{name}" if name in taken else name


def as_word(value: Any) -> str:
    """Return a value as a command line takes it. Anything but text is written as JSON."""
    return value if isinstance(value, str) else json.dumps(value)


def _with_flag(
    words: tuple[str, ...], flag: str, value: Any, old_words: int | None = None
) -> tuple[str, ...]:
    [(name, _)] = flag_spans([flag])
    spans = [span for other, span in flag_spans(words) if other == name]
    if old_words is not None:
        spans = [slice(span.start, min(span.stop, span.start + 1 + old_words)) for span in spans]
    values = [as_word(item) for item in (value if isinstance(value, list) else [value])]
    if not spans:
        return words if value is None else (*words, flag, *values)

    edited = list(words)
    # A repeated flag keeps its last place, since that is the one that counts.
    spelling, equals, _ = words[spans[-1].start].partition("=")
    if value is None:
        edited[spans[-1]] = []
    elif equals and len(values) == 1:
        edited[spans[-1]] = [f"{spelling}={values[0]}"]
    else:
        edited[spans[-1]] = [spelling, *values]
    for span in reversed(spans[:-1]):
        del edited[span]
    return tuple(edited)


def _renamed(words: tuple[str, ...], old_path: str, new_path: str) -> tuple[str, ...]:
    return tuple(
        word.removesuffix(old_path) + new_path
        if old_path in (word, word.partition("=")[2])
        else word
        for word in words
    )
