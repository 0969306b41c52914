"""A training log can give these fields of a step, as a pattern's groups or a JSON line's keys."""

import re

from autotune.schema.errors import BadInput, suggest
from autotune.schema.units import GIB, MIB

TIMES = ("step_time_s", "step_time_ms", "tokens_per_s", "tokens_per_s_per_device", "samples_per_s")
"""Any one of these gives a step's time."""
BYTES_BY_PEAK = {"peak_gib": GIB, "peak_gb": 10**9, "peak_mib": MIB, "peak_bytes": 1}
"""The fields for peak reserved memory, each with the bytes in its unit."""
BYTES_BY_ALLOCATED = {
    "allocated_gib": GIB,
    "allocated_gb": 10**9,
    "allocated_mib": MIB,
    "allocated_bytes": 1,
}
"""The fields for peak allocated memory, each with the bytes in its unit."""
CHECKED_FIGURES = ("loss", "grad_norm")
"""A run is rejected if one of these is not finite."""
NAMES = ("step", *TIMES, *BYTES_BY_PEAK, *BYTES_BY_ALLOCATED, *CHECKED_FIGURES, "global_batch")


def compiled(pattern: str) -> re.Pattern[str]:
    """Return `trainer.pattern` compiled. Raise `BadInput` if its groups cannot describe a step."""
    try:
        expression = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise BadInput(f"trainer.pattern is not a regular expression: {error}.") from error
    for name in expression.groupindex:
        if name not in NAMES:
            raise BadInput(f"trainer.pattern has a group called {name}. {suggest(name, NAMES)}")
    if expression.groupindex.keys().isdisjoint(TIMES):
        raise BadInput(
            r"trainer.pattern needs a group for the time, such as (?P<step_time_s>[\d.]+). "
            f"Choose from: {', '.join(TIMES)}."
        )
    return expression
