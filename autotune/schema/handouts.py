"""These are the answers of `ask` and `tell`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.schema.result import SweepResult
from autotune.schema.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Asked:
    """This is what `ask` returns: a trial to run, or else that there is none."""

    out: Path
    """The sweep's folder."""
    number: int | None = None
    """The trial's number, to tell it by. It is None if there is no trial to hand out."""
    command: str | None = None
    """The trial's command, for a shell. Its output is the log to tell."""
    waiting: tuple[int, ...] = ()
    """If there is no trial, those that are still out. Once they are told, there may be more."""
    result: SweepResult | None = None
    """The sweep's result, once the search is over."""

    def to_json(self) -> dict[str, Any]:
        """Return what `ask --json` prints."""
        document: dict[str, Any] = {
            "out": str(self.out),
            "number": self.number,
            "command": self.command,
        }
        return document | {"waiting": list(self.waiting)} if self.waiting else document


@dataclass(frozen=True, kw_only=True)
class Told:
    """This is what `tell` returns."""

    out: Path
    """The sweep's folder."""
    trial: Trial | None = None
    """The trial as it is stored, or None if its log waits for a sweep that is running."""
    waiting: tuple[int, ...] = ()
    """The trials that are still out."""
    result: SweepResult | None = None
    """The sweep's result, once the search is over."""

    def to_json(self) -> dict[str, Any]:
        """Return what `tell --json` prints."""
        trial = self.trial
        return {
            "out": str(self.out),
            "number": trial.number if trial else None,
            "status": trial.outcome.status if trial else None,
            "message": trial.outcome.message if trial else None,
            "waiting": list(self.waiting),
            "result": self.result.to_json() if self.result else None,
        }
