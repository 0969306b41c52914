"""A lesson is a cause that a sweep inferred from its trials. It is never a measurement."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.schema.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """This is one thing that the prior had wrong, in words and as the settings that mend it."""

    sentence: str
    """A clause such as "collectives across nodes are 4x slower than the catalogue"."""
    cluster: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The new values of the cluster's settings, by their names."""
    framework: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The new values of the framework's settings, by their names."""

    def applied_to(self, problem: Problem) -> Problem:
        """Return the problem with the lesson's settings."""
        return replace(
            problem,
            cluster=replace(problem.cluster, **self.cluster),
            framework=replace(problem.framework, **self.framework),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the lesson as --json prints it."""
        return {
            "sentence": self.sentence,
            "cluster": dict(self.cluster),
            "framework": dict(self.framework),
        }
