"""List the runs of consecutive layers that each stage may hold, and pick the best of them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Indices


class _Options(NamedTuple):
    """One stage's spans, with a row for each place where it may end and a column for each size."""

    ends: Indices
    starts: Indices
    spans: Indices
    """The number of the span, or -1 where the stages before it cannot end at its start."""


class Spans:
    """A span is a run of layers on one stage. Runs of the same kinds in the same order share one.

    So a model whose layers are all alike has only one span for each stage and size.
    """

    def __init__(self, kinds: Sequence[int], fewest: Sequence[int], most: Sequence[int]) -> None:
        """`kinds` numbers each layer's kind. The others bound the size of each stage."""
        self._layers = layers = len(kinds)
        same_start = _earliest_starts(kinds, max(most))
        self._options: list[_Options] = []
        found: list[np.ndarray] = []
        earlier_ends, count = np.array([0]), 0
        for stage in range(len(fewest)):
            first_end = max(earlier_ends[0] + fewest[stage], layers - sum(most[stage + 1 :]))
            last_end = min(earlier_ends[-1] + most[stage], layers - sum(fewest[stage + 1 :]))
            ends = np.arange(first_end, last_end + 1)
            sizes = np.arange(fewest[stage], most[stage] + 1)
            starts = ends[:, None] - sizes
            is_reached = (earlier_ends[0] <= starts) & (starts <= earlier_ends[-1])
            starts = np.where(is_reached, starts, 0)

            keys = (same_start[starts, sizes] * (layers + 1) + sizes)[is_reached]
            distinct, numbers = np.unique(keys, return_inverse=True)
            spans = np.full(starts.shape, -1)
            spans[is_reached] = count + numbers
            self._options.append(_Options(ends, starts, spans))
            found.append(np.array([np.full(len(distinct), stage), *divmod(distinct, layers + 1)]))
            earlier_ends, count = ends, count + len(distinct)
        self.stage, self.start, self.size = np.hstack(found)

    def __len__(self) -> int:
        return len(self.stage)

    def least_slowest(self, times_s: np.ndarray) -> np.ndarray:
        """Return the least time that the slowest stage can have, for each row of the spans' times.

        A span that does not fit has an infinite time.
        """
        times_s = np.column_stack([times_s, np.full(len(times_s), np.inf)])
        # The best that the stages so far can do, by the number of layers that they hold.
        slowest_s = np.zeros((len(times_s), self._layers + 1))
        for ends, starts, spans in self._options:
            slowest_s[:, ends] = np.maximum(slowest_s[:, starts], times_s[:, spans]).min(axis=2)
        return slowest_s[:, self._layers]

    def cheapest(self, costs: np.ndarray) -> Indices:
        """Return one span for each stage, which hold all the layers at the least cost in all."""
        costs = np.append(costs, np.inf)
        total = np.zeros(self._layers + 1)
        picks = []
        for ends, starts, spans in self._options:
            options = total[starts] + costs[spans]
            picks.append(options.argmin(axis=1))
            total[ends] = options.min(axis=1)

        chosen, end = [], self._layers
        for (ends, starts, spans), pick in zip(self._options[::-1], picks[::-1], strict=True):
            row = end - ends[0]
            chosen.append(spans[row, pick[row]])
            end = starts[row, pick[row]]
        return np.array(chosen[::-1])


cached_spans = lru_cache(maxsize=256)(Spans)


def _earliest_starts(kinds: Sequence[int], longest: int) -> np.ndarray:
    """Return, by a run's start and size, where the first run of the same kinds starts."""
    layers = len(kinds)
    earliest = np.zeros((layers + 1, longest + 1), np.intp)
    for size in range(1, min(layers, longest) + 1):
        runs = layers + 1 - size
        # Two runs are alike if they are without their last layers, and those are alike too.
        keys = earliest[:runs, size - 1] + (layers + 1) * np.asarray(kinds[size - 1 :])
        _, firsts, alike = np.unique(keys, return_index=True, return_inverse=True)
        earliest[:runs, size] = firsts[alike]
    return earliest
