"""With `max`, a request leaves its sequence length or micro-batch for a plan to choose."""

from collections.abc import Callable

from autotune.inputs.config.compose import Composed
from autotune.schema.request import Request


def with_open_size(composed: Composed, assemble: Callable[[Composed], Request]) -> Request:
    """Return the request that `assemble` gives, with a stand-in for any `max`."""
    return assemble(composed)
