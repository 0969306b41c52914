"""`trainer.command`: the user's launcher, with {fields} where a trial's values go. No shell ever sees it."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autotune.schema.errors import BadInput
from autotune.schema.recipe import Choice, as_typed

# {name}, or {name:text} for a text that is there only if the value is on. {{name}} and JSON's braces are text.
FIELD = re.compile(
    r"\{(?P<escaped>\{[A-Za-z_][^{}]*\})\}|\{(?P<name>[A-Za-z_][\w.]*)(?::(?P<when_on>[^{}]+))?\}"
)
VARIABLE = re.compile(r"[A-Za-z_]\w*=")
SECRET = re.compile(
    r"^(?!(?:\w*_)?(?:BOS|EOS|PAD|UNK|MASK)_TOKEN=)(?P<variable>\w*(?:TOKEN|SECRET|PASSWORD|(?:API|ACCESS)_KEY))=[^{]*$"
    r"|://[^/\s:@]*:[^/\s]+@"
)
QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
SHELL_OPERATOR = re.compile(r"[|;]\|?|&&|(?<!\S)(?:[\d&]?>>?(?:&\d)?|[<&])")
# A shell would expand these at the start of a path: ~, ~user and $NAME.
PATH_START = re.compile(r"^~$|^(?P<option>[\w.+-]+=)?(?P<start>~[\w.-]*|\$[A-Za-z_]\w*)(?=/)")
OFF = (None, False, "none")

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
FLAGS = "{flags}"  # a word that becomes several


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    environment: Mapping[str, str]  # beside the user's own

    def __str__(self) -> str:
        variables = (f"{name}={shlex.quote(value)}" for name, value in self.environment.items())
        return " ".join([*variables, shlex.join(self.words)])


def _with_paths_expanded(word: str) -> str:
    """Without a shell, a script that is given ~/checkpoints would make a folder named ~."""
    found = PATH_START.match(word)
    if not found or (
        "$" in found[0] and " " in word
    ):  # the second is a script for the shell that it is given to
        return word
    start = os.path.expandvars(os.path.expanduser(found["start"] or "~"))  # noqa: PTH111
    return (found["option"] or "") + start + word[found.end() :]


class Template:
    def __init__(self, text: str) -> None:
        if "\0" in text:
            raise BadInput("trainer.command has a NUL character, which no program can be given.")
        try:
            words = shlex.split(text := text.replace("\\\n", " "))
        except ValueError as error:
            raise BadInput(
                f"trainer.command cannot be split into words: {str(error).lower()}."
            ) from error
        if operator := SHELL_OPERATOR.search(QUOTED.sub("_", text)):
            raise BadInput(
                f"trainer.command has '{operator[0]}', but it runs without a shell, and its output is kept for you. "
                "Put anything more in a script, and name that."
            )
        if any(FLAGS in word and word != FLAGS for word in words):
            raise BadInput(
                f"In trainer.command, {FLAGS} becomes several words, so it must stand alone."
            )
        start = next((index for index, word in enumerate(words) if not VARIABLE.match(word)), None)
        if (
            start is None
            or words[start] == FLAGS
            or any(each["when_on"] for each in FIELD.finditer(words[start]))
        ):
            raise BadInput("trainer.command names no program.")
        expanded = [_with_paths_expanded(word) for word in words]
        self.variables = dict(word.split("=", 1) for word in expanded[:start])
        self.words = expanded[start:]
        self.expanded_paths = [new for old, new in zip(words, expanded, strict=True) if new != old]
        found = [each for word in words for each in FIELD.finditer(word) if not each["escaped"]]
        self.fields = frozenset(each["name"] for each in found)
        self.on_or_off = self.fields - {each["name"] for each in found if each["when_on"] is None}
        if secret := next(filter(None, map(SECRET.search, words)), None):
            what = secret["variable"] or "a URI's password"
            raise BadInput(
                f"trainer.command sets {what}, and the command is stored, logged and shown in the report. "
                "Export a secret in your shell: trials inherit it."
            )

    @property
    def uses_the_export(self) -> bool:
        return not self.fields.isdisjoint(OF_THE_EXPORT)

    def filled(self, values: Mapping[str, Choice], flags: Sequence[str] = ()) -> Command:
        """A value is never split or read again. A word that its fields leave empty is dropped."""

        def text_of(found: re.Match[str]) -> str:
            if found["escaped"]:
                return found["escaped"]
            value, when_on = values[found["name"]], found["when_on"]
            return as_typed(value) if when_on is None else when_on * (value not in OFF)

        words: list[str] = []
        for word in self.words:
            if word == FLAGS:
                words += flags
            elif (text := FIELD.sub(text_of, word)) or not word:
                words.append(text)
        environment = {name: FIELD.sub(text_of, value) for name, value in self.variables.items()}
        return Command(tuple(words), environment)
