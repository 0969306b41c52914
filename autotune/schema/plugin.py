"""A plug-in is a technique's source code. The rest of the tuner reads it through a description."""

import sys
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

from autotune.schema.errors import BadInput
from autotune.schema.recipe import Choice
from autotune.schema.technique import Cost, Technique

if TYPE_CHECKING:
    from autotune.schema.problem import Problem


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
class Plugin:
    """A plug-in holds its source, so that a worker needs no copy of its file."""

    name: str
    path: str
    source: str = field(repr=False)

    @property
    def technique(self) -> Technique:
        """The plug-in's technique. The first use runs its code."""
        return _loaded(self)

    def describe(self, problem: "Problem") -> Description:
        """Return what the technique says of the problem."""
        technique = self.technique
        return Description(
            name=self.name,
            lossy=technique.lossy,
            needs_more_steps=technique.needs_more_steps,
            needs=tuple((name, tuple(values)) for name, values in technique.needs.items()),
            matrices=tuple(technique.matrices),
            refusal=technique.refusal(problem),
            is_emulated=technique.is_emulated(problem),
            cost=technique.cost(problem),
        )


@cache
def _loaded(plugin: Plugin) -> Technique:
    module = ModuleType(f"autotune_technique_{plugin.name}")
    sys.modules[module.__name__] = module
    exec(compile(plugin.source, plugin.path, "exec"), vars(module))
    for value in vars(module).values():
        is_technique = isinstance(value, type) and issubclass(value, Technique)
        if is_technique and getattr(value, "name", None) == plugin.name:
            technique: Technique = value()
            return technique
    raise BadInput(f"{plugin.path} has no subclass of Technique whose name is {plugin.name}.")
