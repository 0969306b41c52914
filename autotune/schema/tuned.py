"""A sweep of the user's own command hands back that command, with a few settings changed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Edit:
    """An edit changes one setting, under the name that the user's tool has for it."""

    key: str
    old: Any
    """The value that was in force, even if it was only a default. None means that it had none."""
    new: Any
    place: str
    """Where to make it: a file's path, "the command", or a call in the user's code."""
    is_in_code: bool = False
    """Whether it is an argument in the user's own script, which no flag or file can carry."""

    def to_json(self) -> dict[str, Any]:
        """Return the edit as --json prints it."""
        return {"key": self.key, "from": self.old, "to": self.new}


IN_THE_COMMAND = "the command"


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    """A suggestion would be faster, but changes the training, so it is searched only if asked."""

    setting: str
    """The setting that asks for it."""
    gain: float
    """The predicted gain in speed, as a share."""


@dataclass(frozen=True, kw_only=True)
class TunedCommand:
    """This is the winner of a sweep, as the user's own command."""

    words: tuple[str, ...]
    edits: tuple[Edit, ...]
    launch_script: Path
    training_s: tuple[float | None, float | None] = (None, None)
    """The time for the steps of the whole training, before and after, as far as it is known."""
    suggestions: tuple[Suggestion, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Return the keys that it adds to the sweep's JSON."""
        before_s, after_s = self.training_s
        return {
            "command": list(self.words),
            "edits": [edit.to_json() for edit in self.edits],
            "edit_places": [edit.place for edit in self.edits],
            "edits_in_code": [edit.key for edit in self.edits if edit.is_in_code],
            "training_time_s": {"from": before_s, "to": after_s},
            "suggestions": [vars(suggestion) for suggestion in self.suggestions],
        }
