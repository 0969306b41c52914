"""What a training log can say of a step, by the names of a pattern's groups or of a JSON line's keys."""

import re

from autotune.schema.errors import BadInput, suggest
from autotune.schema.units import GIB, MIB

TIMES = ("step_time_s", "step_time_ms", "tokens_per_s", "tokens_per_s_per_device", "samples_per_s")
BYTES_BY_PEAK = {"peak_gib": GIB, "peak_mib": MIB, "peak_bytes": 1}
BYTES_BY_ALLOCATED = {"allocated_gib": GIB, "allocated_mib": MIB, "allocated_bytes": 1}
CHECKED_FIGURES = ("loss", "grad_norm")  # a run is rejected if one is not finite
NAMES = ("step", *TIMES, *BYTES_BY_PEAK, *BYTES_BY_ALLOCATED, *CHECKED_FIGURES, "global_batch")


def compiled(pattern: str) -> re.Pattern[str]:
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
