"""`trainer.command` is the user's command line, with {fields} where a trial's values go.

It is split into words here, and no shell ever sees it.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autotune.schema.errors import BadInput
from autotune.schema.recipe import Choice, as_typed

# A field is {name}, or {name:text} for a text that appears only if the value is on.
# {{name}} and JSON's braces are plain text.
FIELD = re.compile(
    r"\{(?P<escaped>\{[A-Za-z_][^{}]*\})\}|\{(?P<name>[A-Za-z_][\w.]*)(?::(?P<when_on>[^{}]+))?\}"
)
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
SECRET = re.compile(
    r"^(?!(?:\w*_)?(?:BOS|EOS|PAD|UNK|MASK)_TOKEN=)"
    r"(?P<variable>\w*(?:TOKEN|SECRET|PASSWORD|(?:API|ACCESS)_KEY))=[^{]*$"
    r"|://[^/\s:@]*:[^/\s]+@"
)
QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
SHELL_OPERATOR = re.compile(r"[|;]\|?|&&|(?<!\S)(?:[\d&]?>>?(?:&\d)?|[<&])")
# A shell would expand these at the start of a path: ~, ~user and $NAME.
PATH_START = re.compile(r"^~$|^(?P<option>[\w.+-]+=)?(?P<start>~[\w.-]*|\$[A-Za-z_]\w*)(?=/)")

OFF = (None, False, "none")
"""With one of these values, {name:text} is left out. Zero equals False, so it is off too."""

# Beside the recipe's own fields, a template may use these.
OF_THE_JOB = (
    "dp",
    "accumulation_steps",
    "global_batch",
    "seq_len",
    "devices",
    "devices_per_node",
    "nodes",
    "steps",
)
OF_THE_TRIAL = ("recipe", "scratch", "port", "python")
OF_THE_EXPORT = ("config", "flags", "launch")

FLAGS_WORD = "{flags}"
"""This one word becomes all the flags of an export."""


@dataclass(frozen=True)
class Command:
    """A command is a template with its fields filled in, ready to run."""

    words: tuple[str, ...]
    environment: Mapping[str, str]
    """The variables to add to the user's own environment."""

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*variables, shlex.join(self.words)])


class Template:
    """A template is `trainer.command`, parsed and checked.

    Attributes:
        variables: The environment variables that are assigned before the program's name.
        words: The program and its arguments.
        expanded_paths: The words in which a leading ~ or $NAME was expanded.
        fields: The names of all the fields that it uses.
        on_or_off: The fields that it uses only as {name:text}, and never for their value.
    """

    def __init__(self, text: str) -> None:
        words = _split(text)
        program_index = _program_index(words)
        _check_no_secret(words)

        expanded = [_with_path_expanded(word) for word in words]
        self.variables = dict(word.split("=", 1) for word in expanded[:program_index])
        self.words = expanded[program_index:]
        self.expanded_paths = [new for old, new in zip(words, expanded, strict=True) if new != old]

        uses = [use for word in words for use in FIELD.finditer(word) if not use["escaped"]]
        self.fields = frozenset(use["name"] for use in uses)
        self.on_or_off = self.fields - {use["name"] for use in uses if use["when_on"] is None}

    @property
    def uses_the_export(self) -> bool:
        """Return whether some field needs the recipe exported for the user's framework."""
        return not self.fields.isdisjoint(OF_THE_EXPORT)

    def filled(self, values: Mapping[str, Choice], flags: Sequence[str] = ()) -> Command:
        """Return the command with these values in its fields.

        A value is never split or parsed again. A word that its fields leave empty is dropped.
        """

        def text_of(field: re.Match[str]) -> str:
            if field["escaped"]:
                return field["escaped"]
            value = values[field["name"]]
            if field["when_on"] is None:
                return as_typed(value)
            return "" if value in OFF else field["when_on"]

        words: list[str] = []
        for word in self.words:
            if word == FLAGS_WORD:
                words += flags
                continue
            filled_word = FIELD.sub(text_of, word)
            if filled_word or not word:
                words.append(filled_word)
        environment = {name: FIELD.sub(text_of, value) for name, value in self.variables.items()}
        return Command(tuple(words), environment)


def _split(text: str) -> list[str]:
    """Return the words of a command line. Raise `BadInput` if it cannot run without a shell."""
    if "\0" in text:
        raise BadInput("trainer.command has a NUL character, which no program can be given.")
    one_line = text.replace("\\\n", " ")
    try:
        words = shlex.split(one_line)
    except ValueError as error:
        raise BadInput(
            f"trainer.command cannot be split into words: {str(error).lower()}."
        ) from error
    operator = SHELL_OPERATOR.search(QUOTED.sub("_", one_line))
    if operator:
        raise BadInput(
            f"trainer.command has '{operator[0]}', but it runs without a shell, "
            "and its output is kept for you. Put anything more in a script, and name that."
        )
    if any(FLAGS_WORD in word and word != FLAGS_WORD for word in words):
        raise BadInput(
            f"In trainer.command, {FLAGS_WORD} becomes several words, so it must stand alone."
        )
    return words


def _program_index(words: Sequence[str]) -> int:
    """Return the index of the program's name, which is the first word that sets no variable."""
    for index, word in enumerate(words):
        if ASSIGNMENT.match(word):
            continue
        may_be_dropped = word == FLAGS_WORD or any(use["when_on"] for use in FIELD.finditer(word))
        if may_be_dropped:
            break
        return index
    raise BadInput("trainer.command names no program.")


def _check_no_secret(words: Sequence[str]) -> None:
    for word in words:
        secret = SECRET.search(word)
        if secret:
            name = secret["variable"] or "a URI's password"
            raise BadInput(
                f"trainer.command sets {name}, and the command is stored, logged and shown in "
                "the report. Export a secret in your shell: trials inherit it."
            )


def _with_path_expanded(word: str) -> str:
    """Return the word with a leading ~ or $NAME expanded.

    Without a shell, a script that is given ~/checkpoints would make a folder named ~.
    """
    match = PATH_START.match(word)
    if not match:
        return word
    # Such a word is a script for a shell, as in bash -c '$HOME/run --now', which expands it itself.
    if "$" in match[0] and " " in word:
        return word
    start = os.path.expandvars(os.path.expanduser(match["start"] or "~"))  # noqa: PTH111
    return (match["option"] or "") + start + word[match.end() :]
