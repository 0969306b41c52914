"""Read and write the recipe fields that have one entry for each pipeline stage, as in `3/4/4/2`."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby

from autotune.schema.errors import BadInput

STAGE_FIELDS = ("stage_devices", "stage_layers", "stage_recompute")
"""The solver chooses these inside a recipe, so no search lists their values."""
MOST_ENTRIES = 4096

_COUNT = r"[0-9]{1,6}"
_POOL_NAMES = r"[^/+*,\s]+(?:\+[^/+*,\s]+)*"


def normal_stages(field: str, text: str) -> str:
    """Return a field's text with every entry written out, or raise BadInput.

    `4*3` stands for `4/4/4`.
    """
    is_of_pools = field == "stage_devices"
    pattern = re.compile(rf"({_POOL_NAMES if is_of_pools else _COUNT})(?:\*([1-9][0-9]{{0,3}}))?")
    entries: list[str] = []
    for part in text.split("/"):
        match = pattern.fullmatch(part.strip())
        if match is None or len(entries) + int(match[2] or 1) > MOST_ENTRIES:
            entry, example = "a count of layers", "3/4/4/2"
            if is_of_pools:
                entry, example = "a pool's name", "h100/a100/a100"
            raise BadInput(
                f"recipe.{field}={text} must have {entry} for each stage, parted by slashes, "
                f"such as {example}. With auto it is chosen for you."
            )
        entries += [match[1] if is_of_pools else str(int(match[1]))] * int(match[2] or 1)
    return stages_text(entries)


def stages_text(entries: Iterable[object]) -> str:
    """Return the value of a field that has these entries."""
    return "/".join(map(str, entries))


def short_stages_text(text: str) -> str:
    """Return the text with three or more equal entries in a row written as one, such as `4*3`."""
    parts = []
    for entry, run in groupby(text.split("/")):
        count = len(list(run))
        parts += [f"{entry}*{count}"] if count > 2 else [entry] * count
    return stages_text(parts)


@lru_cache(maxsize=4096)
def stage_counts(text: str) -> tuple[int, ...]:
    """Return the counts in a value of `stage_layers` or `stage_recompute`."""
    return tuple(map(int, text.split("/")))


def stage_pool_names(text: str) -> tuple[tuple[str, ...], ...]:
    """Return the names in a value of `stage_devices`. A stage has one for each of its parts."""
    return tuple(tuple(stage.split("+")) for stage in text.split("/"))
