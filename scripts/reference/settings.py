"""The settings, read from the schema's dataclasses and from the defaults in conf/."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import MISSING, fields
from importlib.resources import files
from itertools import pairwise
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import yaml

from autotune.inputs.config.presets import CONF_MODULE
from autotune.schema.cluster import Cluster
from autotune.schema.framework import Framework
from autotune.schema.gate import GateSettings
from autotune.schema.job import Job
from autotune.schema.launcher import LauncherSettings
from autotune.schema.model import Model
from autotune.schema.recipe import Recipe
from autotune.schema.request import PlanSettings, RaySettings, SearchSettings
from autotune.schema.trainer import TrainerSettings

SECTIONS = {
    "recipe": Recipe,
    "model": Model,
    "job": Job,
    "cluster": Cluster,
    "framework": Framework,
    "search": SearchSettings,
    "trainer": TrainerSettings,
    "gate": GateSettings,
    "ray": RaySettings,
    "launcher": LauncherSettings,
    "plan": PlanSettings,
}
# The default presets of the groups that a user seldom chooses. A later file overrides an earlier.
DEFAULT_PRESETS = {"search": ["default"], "trainer": ["full", "auto"]}


class Setting(NamedTuple):
    """One key of a config."""

    key: str
    default: str | None
    """As it is typed, or None if the setting has none."""
    choices: list[str]
    description: str

    def __str__(self) -> str:
        """Return the setting's entry on the page."""
        heading = f"`{self.key}`"
        if self.default is not None:
            heading += f" = `{self.default}`"
        entry = f"{heading}: {self.description}"
        if any(f"`{choice}`" not in self.description for choice in self.choices):
            entry += f" Values: {', '.join(f'`{choice}`' for choice in self.choices)}."
        return entry


def settings_of(section: str) -> Iterator[Setting]:
    """Yield the settings of a section, and raise ValueError if one has no attribute docstring."""
    kind = SECTIONS[section]
    docstrings = _attribute_docstrings(kind)
    types = get_type_hints(kind)
    configured = _configured_defaults(section)
    for field in fields(kind):
        if field.name not in docstrings:
            raise ValueError(f"{kind.__name__}.{field.name} needs an attribute docstring.")
        key = field.name.removesuffix("_bytes")  # a size is typed with its unit
        default = configured.get(key, field.default)
        yield Setting(
            key=f"{section}.{key}",
            default=None if default is MISSING or default == () else _as_typed(default),
            choices=_choices(types[field.name]),
            description=docstrings[field.name],
        )


def _attribute_docstrings(kind: type) -> dict[str, str]:
    """Return the string that follows each field. Python keeps these only in the source."""
    [definition] = ast.parse(inspect.getsource(kind)).body
    docstrings = {}
    for statements in pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=text)):
                docstrings[name] = text
    return docstrings


def _configured_defaults(section: str) -> dict[str, Any]:
    """Return the values that conf/ gives, which take the place of the dataclass's defaults."""
    conf = files(CONF_MODULE)
    defaults = yaml.safe_load((conf / "config.yaml").read_text()).get(section, {})
    for preset in DEFAULT_PRESETS.get(section, []):
        defaults |= yaml.safe_load((conf / section / f"{preset}.yaml").read_text())
    return defaults


def _as_typed(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]


def _choices(annotation: Any) -> list[str]:
    """Return the values of the Literals in a type."""
    origin = get_origin(annotation)
    if origin is Literal:
        return [_as_typed(value) for value in get_args(annotation)]
    if origin in (Union, UnionType, tuple):
        return [choice for part in get_args(annotation) for choice in _choices(part)]
    return []
