"""Two settings take the word `max` in a plan. Anywhere else it is refused, with a way out."""

from typing import Any

from autotune.schema.errors import BadInput

MAX = "max"
SEQ_LEN_KEY = "job.seq_len"
MICRO_BATCH_KEY = "recipe.micro_batch"
GLOBAL_BATCH_KEY = "job.global_batch"
KEYS_WITH_MAX = (SEQ_LEN_KEY, MICRO_BATCH_KEY)


def is_max(value: Any) -> bool:
    """Return whether a setting's value is the word `max`."""
    return isinstance(value, str) and value.strip().lower() == MAX


def refuse_max(key: str, value: Any) -> None:
    """Raise BadInput if a size that must be a number by now is `max`."""
    if not is_max(value):
        return
    if key in KEYS_WITH_MAX:
        raise BadInput(
            f"{key}={MAX} is a question for `autotune plan`, and this command needs a number. "
            "Run `autotune plan` with the same settings, and give the number that it finds."
        )
    if key == GLOBAL_BATCH_KEY:
        raise BadInput(
            f"{key}={MAX} has no answer, since gradient accumulation lets any global batch fit. "
            f"For the most sequences that a device holds at once, use {MICRO_BATCH_KEY}={MAX} "
            "with `autotune plan`."
        )
