"""This is the answer of `train`."""

from dataclasses import dataclass
from typing import Any

from autotune.schema.outcome import Outcome
from autotune.schema.outcome_json import run_json
from autotune.schema.run import Run
from autotune.schema.tabular import Tabular


@dataclass(frozen=True)
class Trained(Tabular):
    """This is the run that was chosen, and how it went. Its table has a row for each step."""

    run: Run
    outcome: Outcome

    def to_json(self) -> dict[str, Any]:
        """Return what `train --json` prints."""
        return run_json(self.run, self.outcome)
