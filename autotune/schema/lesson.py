"""A lesson is a cause that a sweep inferred from its trials. It is never a measurement."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """This is one thing that the prior had wrong, in words and as the settings that mend it."""

    sentence: str
    """A clause such as "collectives across nodes are 4x slower than the catalogue"."""
    cluster: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The new values of the cluster's settings, by their names."""
    framework: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The new values of the framework's settings, by their names."""

    def to_json(self) -> dict[str, Any]:
        """Return the lesson as --json prints it."""
        return {
            "sentence": self.sentence,
            "cluster": dict(self.cluster),
            "framework": dict(self.framework),
        }
