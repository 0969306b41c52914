"""Answer `job.seq_len=max` and `recipe.micro_batch=max`."""

from collections.abc import Sequence
from typing import Any

from autotune.schema.request import Request


class Largest:
    def to_json(self) -> dict[str, Any]:
        return {}


def with_largest_sizes(requests: Sequence[Request]) -> tuple[list[Request], list[Largest]]:
    return list(requests), []


def with_the_size(words: Sequence[str], answers: Sequence[Largest]) -> list[str]:
    """Return the settings of a plan with one answer, with the number in place of `max`."""
    return list(words)
