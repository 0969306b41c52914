"""What the driver asks of the tracing process. Each arrives as one line of JSON."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Session:
    """This is what all the ranks that one process traces have in common."""

    framework: str
    program: str
    """The user's script, or the name of their module."""
    is_module: bool
    properties: dict[str, Any]
    """The fields of the fake GPU's `Properties`."""
    scratch: str
    """The one folder that may be written to."""
    cache: str
    """The folder in which the fake GPU's library is built and kept."""


@dataclass(frozen=True)
class RankLaunch:
    """This is what one rank is started with."""

    arguments: list[str]
    environment: dict[str, str]
    vocab: int
    """The size of the tokenizer, whose files are not read."""
    import_paths: list[str]
    keeps_placeholders: bool
    """Whether Megatron keeps its placeholders for gradients, as it does with Transformer Engine."""


class CannotFollow(BaseException):
    """The arguments name settings that a trace cannot follow. No framework's handler stops it."""
