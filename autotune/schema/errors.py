"""The user can act on these errors, so the command line shows them without a traceback."""

import difflib
from collections.abc import Iterable


class AutotuneError(Exception):
    """This is the base class of every error that is meant for the user."""

    exit_status = 1


class BadInput(AutotuneError):
    """A setting, a file or an argument is not valid."""

    exit_status = 2


class NothingFits(AutotuneError):
    """No recipe fits in memory, by the prediction or in its trial."""

    exit_status = 3


def require_positive(section: str, **values: float | None) -> None:
    """Raise `BadInput` if a setting is zero, negative, NaN or absurdly large. None passes."""
    for name, value in values.items():
        if value is None:
            continue
        if not value > 0:
            raise BadInput(f"{section}.{name}={value} must be greater than 0.")
        if value > 2**53:
            raise BadInput(f"{section}.{name}={value} is too large to be meant.")


def require_at_most(section: str, limit: int, **values: int) -> None:
    """Raise `BadInput` if a setting is above the limit."""
    for name, value in values.items():
        if value > limit:
            raise BadInput(f"{section}.{name}={value} is over the limit of {limit:,}.")


def nearest(word: str, options: Iterable[str]) -> str | None:
    """Return the option that `word` is most likely a typo of, or None if none is close."""
    by_lower_case = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if not matches and len(word) > 3:
        matches = [option for option in by_lower_case if option.startswith(word.lower())]
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, options: Iterable[str]) -> str:
    """Return the end of an error message: the nearest option, if any, and then all of them."""
    options = list(options)
    match = nearest(word, options)
    choices = f"Choose from: {', '.join(options)}."
    return f"Did you mean {match}? {choices}" if match else choices
