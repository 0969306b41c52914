"""Follow the best recipe as one figure of a cluster grows, and find where more stops helping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from autotune.inputs.config.keys import is_figure
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.figures import figure_of, kind_of

# A smaller gain than this is not worth other hardware.
LEAST_GAIN = 0.02

Goal = Literal["speed", "devices", "seq_len"]
"""What a better figure buys: more tokens/s, fewer devices for `min`, or a longer `max`."""


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    """A what-if is the plans of one job on one cluster, at each listed value of one figure."""

    key: str
    entries: list[ClusterPlan]
    """They are in the order of the figure. Those whose value was refused come last."""
    goal: Goal

    @property
    def answered(self) -> list[ClusterPlan]:
        """The entries that have a recipe."""
        return [entry for entry in self.entries if entry.ranked]

    @property
    def other_settings(self) -> dict[str, Any]:
        """The values that all the entries take from the plan's other lists."""
        return {key: value for key, value in self.entries[0].compared.items() if key != self.key}

    @property
    def recipe_changes(self) -> list[tuple[ClusterPlan, ClusterPlan]]:
        """The neighbours whose best recipes differ."""
        return [
            (lower, higher)
            for lower, higher in pairwise(self.answered)
            if lower.ranked[0].recipe != higher.ranked[0].recipe
        ]

    @property
    def enough(self) -> ClusterPlan | None:
        """The entry with the least figure that comes within `LEAST_GAIN` of the best of them.

        A borderline recipe counts only if no entry has a safe one.
        """
        safe = [one for one in self.answered if one.fits_safely]
        entries = safe or self.answered
        best = max(map(self.merit, entries), default=0)
        return next((one for one in entries if (1 + LEAST_GAIN) * self.merit(one) >= best), None)

    def merit(self, entry: ClusterPlan) -> float:
        """Return how well an entry that has a recipe meets the goal. More is better."""
        if self.goal == "devices":
            return 1 / entry.cluster.devices
        if self.goal == "seq_len":
            return entry.request.problem.job.seq_len
        return entry.ranked[0].tokens_per_s

    def to_json(self) -> dict[str, Any]:
        """Return one entry of `what_if` in the plan's document. A size is in bytes."""
        first, enough = self.entries[0], self.enough
        own = first.own_cluster
        return {
            "key": self.key,
            "cluster": {"device": first.cluster.device, "name": first.cluster.name},
            "compared": self.other_settings,
            "goal": self.goal,
            "own": figure_of(own, self.key) if own else None,
            "recipe_changes_at": [
                figure_of(higher.cluster, self.key) for _, higher in self.recipe_changes
            ],
            "enough": figure_of(enough.cluster, self.key) if enough else None,
        }


def what_ifs(entries: Sequence[ClusterPlan], *, seeks_fewest: bool) -> list[WhatIf]:
    """Return a what-if on the first listed figure, for each cluster and mix of the other lists."""
    key = next(filter(is_figure, entries[0].compared), None)
    if key is None:
        return []
    groups: dict[tuple[Any, ...], list[ClusterPlan]] = {}
    for entry in entries:
        others = [setting for setting in entry.request.compared if setting[0] != key]
        devices = None if seeks_fewest else entry.cluster.devices
        groups.setdefault((kind_of(entry.cluster), devices, *others), []).append(entry)

    def figure(entry: ClusterPlan) -> float:
        return math.inf if entry.is_refused else figure_of(entry.cluster, key) or math.inf

    return [
        WhatIf(key=key, entries=sorted(group, key=figure), goal=_goal_of(group, seeks_fewest))
        for group in groups.values()
    ]


def _goal_of(entries: Sequence[ClusterPlan], seeks_fewest: bool) -> Goal:
    if seeks_fewest:
        return "devices"
    lengths = {entry.request.problem.job.seq_len for entry in entries if entry.ranked}
    return "seq_len" if len(lengths) > 1 else "speed"
