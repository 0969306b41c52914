"""A word of a script has a marker in place of each part whose value cannot be worked out."""

import re

# These are private-use characters, so no script has them, and no word is split at them.
_UNSET, _UNKNOWN, _END, _SPACE = "\ue000", "\ue001", "\ue002", "\ue003"
_UNSET_PART = re.compile(f"{_UNSET}[^{_END}]*{_END}")


def unset(name: str) -> str:
    """Return the marker of a variable that has no value here, though it may in a real launch."""
    return f"{_UNSET}${name}{_END}"


def unknown(source: str) -> str:
    """Return the marker of source code whose value only a run could tell, such as $(hostname)."""
    return _UNKNOWN + _SPACE.join(shown(source).split()) + _END


def is_unresolved(word: str) -> bool:
    """Return whether any part of the word is a marker."""
    return _END in word


def as_the_shell_sees(word: str) -> str | None:
    """Return the word with its unset variables empty, or None if a part of it is unknown."""
    return None if _UNKNOWN in word else _UNSET_PART.sub("", word)


def shown(word: str) -> str:
    """Return the word with source code in place of its markers."""
    return re.sub(f"[{_UNSET}{_UNKNOWN}{_END}]", "", word).replace(_SPACE, " ")
