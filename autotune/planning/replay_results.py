"""These types hold what a replay found."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from autotune.inputs.tables.run_row import RunRow
from autotune.schema.tabular import Tabular


@dataclass(frozen=True, kw_only=True)
class Replay:
    """The search of one group of a run table. Rows count from 0, over the whole table."""

    group: str
    candidates: dict[int, RunRow]
    order: list[int]
    """The rows in the order in which they were tried."""
    would_stop_after: int | None
    """The number of trials after which a sweep would have stopped by itself."""

    @property
    def ooms(self) -> int:
        """The number of tried rows that ran out of memory."""
        return sum(self.candidates[row].status == "oom" for row in self.order)

    def regrets(self) -> list[float]:
        """Return, after each trial, the share of the group's best speed that is still missing."""
        speeds = {
            number: row.tokens_per_s_per_device or 0
            for number, row in self.candidates.items()
            if row.finished
        }
        best = max(speeds.values(), default=0)
        if not best:
            return []
        best_so_far = accumulate((speeds.get(number, 0) for number in self.order), max)
        return [1 - speed / best for speed in best_so_far]

    def trials_until(self, regret: float) -> int | None:
        """Return the number of trials that brought the regret down to this, if any did."""
        for count, remaining in enumerate(self.regrets(), start=1):
            if remaining <= regret:
                return count
        return None

    def to_json(self) -> dict[str, Any]:
        """Return one entry of `groups` in the document that `replay --json` prints."""
        return {
            "group": self.group,
            "order": self.order,
            "candidates": len(self.candidates),
            "ooms": self.ooms,
            "regrets": self.regrets(),
            "would_stop_after": self.would_stop_after,
        }


@dataclass(frozen=True)
class Replays(Tabular):
    """The result of `autotune replay`."""

    groups: list[Replay]

    def to_json(self) -> dict[str, Any]:
        """Return the document that `replay --json` prints."""
        return {"groups": [group.to_json() for group in self.groups]}
