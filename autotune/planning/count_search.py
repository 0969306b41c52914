"""Find the smallest device count that is enough, with few plans.

A larger count can be worse, since fewer layouts may divide it and the batch. So this is no
bisection. It tries the counts with the most layouts first. Those show the best that a device can do
at about their size, and any count between two of them is tried unless even that would not do.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

LUCK = 1.03
"""A count may do this much better, for each device, than its neighbours that have more layouts."""
FEW_COUNTS = 3  # So few are all tried.


class Finding(NamedTuple):
    """This is what the plan for one count shows."""

    is_enough: bool
    devices_needed: float | None
    """The devices that would be just enough, if each did as well as at this count. It is None if
    the count has no legal recipe, and so shows nothing of the others."""


def smallest_enough(
    layouts_by_count: Mapping[int, int], try_count: Callable[[int], Finding]
) -> int | None:
    """Return the smallest of these counts that is enough, or None. `try_count` should be cached."""

    def richest(counts: list[int]) -> int:
        middle = counts[len(counts) // 2]
        return max(counts, key=lambda count: (layouts_by_count[count], -abs(count - middle)))

    def search(counts: list[int], neighbours: tuple[int, int]) -> int | None:
        """Return the smallest that is enough, of the counts between two that have been tried."""
        if len(counts) > FEW_COUNTS:
            findings = [try_count(count) for count in neighbours]
            needed = min(filter(None, (found.devices_needed for found in findings)), default=0)
            counts = [count for count in counts if count * LUCK >= needed]
        if len(counts) <= FEW_COUNTS:
            return next((count for count in counts if try_count(count).is_enough), None)
        pivot = richest(counts)
        smaller = [count for count in counts if count < pivot]
        larger = [count for count in counts if count > pivot]
        return (
            search(smaller, (neighbours[0], pivot))
            or (pivot if try_count(pivot).is_enough else None)
            or search(larger, (pivot, neighbours[1]))
        )

    counts = sorted(layouts_by_count)
    previous = None
    while counts:
        # The stretch up to about twice the size ends at its count with the most layouts.
        stretch = [count for count in counts if count < 2 * counts[0]]
        end = richest(stretch)
        smaller = [count for count in stretch if count < end]
        if found := search(smaller, (previous or end, end)):
            return found
        if try_count(end).is_enough:
            return end
        previous = end
        counts = [count for count in counts if count > end]
    return None
