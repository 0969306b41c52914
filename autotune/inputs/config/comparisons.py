"""Split a plan's lists on `job` keys and on a cluster's figures into requests that compare."""

from collections.abc import Callable

from autotune.inputs.config.overrides import Overrides
from autotune.schema.request import Request


def compared_requests(
    overrides: Overrides, load: Callable[[Overrides], list[Request]]
) -> list[Request]:
    """Return what `load` gives for each mix of the listed values."""
    return load(overrides)
