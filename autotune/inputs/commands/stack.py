"""A stack is the software that the user's command runs. It knows that software's own keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.words import (
    UserCommand,
    flag_name,
    flag_values,
    is_flag,
    typed_values,
)
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, Recipe
from autotune.schema.tuned import IN_THE_COMMAND, Edit

WHERE_LEGAL = "where_legal"
"""The key of a baseline's fields that count only if the rules allow them on this cluster."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A reading is what a command says of its training, as sections of our config."""

    framework: dict[str, Any] = field(default_factory=dict)
    """The `framework` section, such as {"extends": "megatron"}."""
    model: dict[str, Any] | None = None
    """The `model` section, if the command describes its model."""
    job: dict[str, Any] = field(default_factory=dict)
    """The `job` settings that the command states."""
    devices: int | None = None
    """The ranks that it starts, unless it takes whatever devices there are."""
    devices_per_node: int | None = None
    baseline: dict[str, Any] = field(default_factory=dict)
    """Its own recipe. `accumulation_steps` may stand in for `job.global_batch`."""
    trainer_fields: frozenset[str] = frozenset()
    """The baseline's fields that mean something only in the Hugging Face Trainer."""
    axes: dict[str, Any] = field(default_factory=dict)
    """The `recipe` section: what is searched unasked. Any other field keeps the command's value."""
    editable: frozenset[str] = frozenset()
    """The recipe fields that the stack can change, and so the user may ask to search."""
    refusals: dict[str, dict[Choice, str]] = field(default_factory=dict)
    """For some fields, the reason for each value that the command cannot be told."""
    notes: tuple[str, ...] = ()
    """They name every key that bears on speed or memory and is not understood."""


class Stack(Protocol):
    """A stack is made for one command. It reads that command, and edits drafts of it.

    Subclass it to inherit the switches, which are plain flags unless a stack knows better.
    """

    command: UserCommand

    def read(self) -> Reading:
        """Return what the command trains, and how. It runs no training."""

    def edit(self, draft: Draft, problem: Problem, baseline: Recipe, recipe: Recipe) -> None:
        """Change the draft from the baseline to the recipe, and list the edits in it.

        Nothing else may change. Raise BadInput if the stack has no key for a change.
        """

    def isolate(self, draft: Draft, scratch: Path) -> None:
        """Make the draft a trial's, which logs every step and leaves no trace outside `scratch`.

        It must not save, resume, evaluate or report to a tracker. These edits are not listed.
        """

    def end_after(self, draft: Draft, steps: int) -> None:
        """Make a trial's draft stop by itself after these steps, unless the hook ends it."""
        return

    def switch_value(self, name: str, listed: Sequence[Choice] = ()) -> Choice:
        """Return the command's own value of `recipe.extra.NAME`, or None if it has none.

        If the `listed` values are true and false, a flag that is absent is off.
        """
        is_on_or_off = bool(listed) and all(isinstance(value, bool) for value in listed)
        words = self._value_words(name, is_on_or_off)
        if words is None:
            return False if is_on_or_off else None
        value = typed_values(words)
        return value if isinstance(value, int | float | str) else None

    def set_switch(self, draft: Draft, name: str, old: Choice, new: Choice) -> None:
        """Change `recipe.extra.NAME` in the draft, and list the edit."""
        flags = [word.partition("=")[0] for word in self.command.arguments if is_flag(word)]
        flag = next((flag for flag in flags if flag_name(flag) == name), None)
        if flag is None:
            flag = f"--{name.replace('_', '-') if self._writes_dashes(flags) else name}"
        old_words = len(self._value_words(name, isinstance(new, bool)) or [])
        if isinstance(new, bool) and not old_words:
            draft.set_flag(flag, [] if new else None, old_words)
        else:
            draft.set_flag(flag, new, old_words)
        draft.edits.append(Edit(key=flag, old=old, new=new, place=IN_THE_COMMAND))

    def _value_words(self, name: str, is_on_or_off: bool) -> list[str] | None:
        """Return the words of the flag's value, or None if the command lacks the flag."""
        return flag_values(self.command.arguments).get(name)

    @staticmethod
    def _writes_dashes(flags: list[str]) -> bool:
        return any("-" in flag.lstrip("-") for flag in flags)
