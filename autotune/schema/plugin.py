"""A plug-in is a technique's source code. The rest of the tuner reads it through a description."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.schema.errors import BadInput
from autotune.schema.plugin_checks import checked_declarations, checked_needs, checked_type
from autotune.schema.plugin_code import blaming, technique_in
from autotune.schema.recipe import Choice
from autotune.schema.technique import Cost, Technique

if TYPE_CHECKING:
    from autotune.schema.problem import Problem

PLUGIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
NAMING_FLAG = "--technique"
"""The flag of `python -m autotune.trainers` that lets it run the plug-in in a run file."""


@dataclass(frozen=True, kw_only=True)
class Description:
    """This is all that a technique says of one problem, as plain data. `Technique` has the keys."""

    name: str
    lossy: bool
    needs_more_steps: bool
    needs: tuple[tuple[str, tuple[Choice, ...]], ...]
    matrices: tuple[str, ...]
    refusal: str | None
    is_emulated: bool
    cost: Cost

    def changes(self, path: str) -> bool:
        """Return whether the technique changes the matrix at this path in a layer."""
        return any(fnmatchcase(path, pattern) for pattern in self.matrices)


@dataclass(frozen=True, kw_only=True)
class Recorded:
    """This is what a technique said of one of a sweep's models."""

    model: str
    parameters: int
    description: Description


@dataclass(frozen=True, kw_only=True)
class PluginRecord:
    """This is what a sweep stores of a plug-in, so that it opens without the plug-in's code."""

    path: str
    sha256: str
    release: str = ""
    models: tuple[Recorded, ...]

    def description_for(self, problem: "Problem") -> Description:
        """Return what was said of the problem's model, or else of the sweep's first."""
        model = problem.model

        def likeness(recorded: Recorded) -> tuple[bool, bool]:
            return recorded.parameters == model.parameters, recorded.model == model.name

        return max(self.models, key=likeness).description


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """A plug-in holds its source, so that a worker needs no copy of its file."""

    name: str
    path: str
    source: str = field(repr=False)
    """It is empty if a stored sweep has no copy of it."""
    package: str = ""
    """The package of an entry point's module, against which its relative imports are resolved."""
    release: str = ""
    """The name and the version of the distribution that has the entry point."""
    record: PluginRecord | None = field(default=None, repr=False)
    """If this is set, the plug-in is from a stored sweep, and its code is never run."""

    @cached_property
    def sha256(self) -> str:
        """The digest of its source."""
        return self.record.sha256 if self.record else digest_of_source(self.source)

    @property
    def technique(self) -> Technique:
        """The plug-in's technique. The first use runs its code."""
        if self.record:
            raise BadInput(
                f"A stored sweep does not run the plug-in {self.name}. "
                f"Add recipe.technique={self.name}, and the --config-dir that has {self.name}.py."
            )
        return technique_in(self)

    def describe(self, problem: "Problem") -> Description:
        """Return what the technique says of the problem. Raise BadInput if that is not valid."""
        return self.record.description_for(problem) if self.record else _described(self, problem)

    def to_json(self) -> dict[str, str]:
        """Return the plug-in as a run file holds it."""
        if not self.source:
            raise BadInput(
                f"The run file needs the code of the plug-in {self.name}, which the sweep lacks. "
                f"Add recipe.technique={self.name}, and the --config-dir that has {self.name}.py."
            )
        return {key: getattr(self, key) for key in ("name", "path", "package", "source")}


def config_dir_of(plugins: Iterable[Plugin]) -> Path | None:
    """Return the --config-dir in which these plug-ins were found, or None if all are installed."""
    return next((Path(plugin.path).parent for plugin in plugins if not plugin.release), None)


def digest_of_source(source: str) -> str:
    """Return the SHA-256 of a plug-in's text, which is the same in any encoding of its file."""
    return hashlib.sha256(source.encode()).hexdigest()


@lru_cache(maxsize=1024)
def _described(plugin: Plugin, problem: "Problem") -> Description:
    technique = plugin.technique
    with blaming(plugin):
        declared = checked_declarations(technique)
        refusal = checked_type("refusal() returns", technique.refusal(problem), str, type(None))
        # A technique need not be able to cost what it refuses.
        cost = Cost() if refusal else technique.cost(problem)
        checked_type("cost() returns", cost, Cost)
        is_emulated = False if refusal else technique.is_emulated(problem)
        return Description(
            **declared,
            needs=checked_needs(technique, cost),
            refusal=refusal or None,
            is_emulated=checked_type("is_emulated() returns", is_emulated, bool),
            cost=cost,
        )
