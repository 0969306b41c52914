"""Errors that the user can act on. The command line shows them without a traceback."""

import difflib
from collections.abc import Iterable


class AutotuneError(Exception):
    exit_status = 1


class BadInput(AutotuneError):
    exit_status = 2


class NothingFits(AutotuneError):
    exit_status = 3


def require_positive(section: str, **values: float | None) -> None:
    """Refuse zero, negative, NaN and absurd sizes by name. None means not set, and passes."""
    for name, value in values.items():
        if value is not None and not value > 0:
            raise BadInput(f"{section}.{name}={value} must be greater than 0.")
        if value is not None and value > 2**53:
            raise BadInput(f"{section}.{name}={value} is too large to be meant.")


def require_at_most(section: str, limit: int, **values: int) -> None:
    for name, value in values.items():
        if value > limit:
            raise BadInput(f"{section}.{name}={value} is over the limit of {limit:,}.")


def nearest(word: str, options: Iterable[str]) -> str | None:
    """The option that `word` is most likely a typo of."""
    by_lower_case = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    matches = matches or [
        option for option in by_lower_case if len(word) > 3 and option.startswith(word.lower())
    ]
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, options: Iterable[str]) -> str:
    """The end of an error message: the nearest option if there is one, then all of them."""
    options = list(options)
    match = nearest(word, options)
    return (f"Did you mean {match}? " if match else "") + f"Choose from: {', '.join(options)}."
