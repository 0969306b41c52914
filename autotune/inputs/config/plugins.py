"""Give a problem the plug-ins that its config names. No other plug-in is ever run."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import filter as matching

from autotune.inputs.config.axes import AUTO, as_list, recipe_value
from autotune.inputs.config.cases import parse_case
from autotune.inputs.config.compose import Composed
from autotune.inputs.config.keys import TECHNIQUE_KEYS
from autotune.inputs.config.plugin_files import find_plugin, missing_plugin
from autotune.rules.fields.plugins import precision_for
from autotune.schema.errors import BadInput
from autotune.schema.plugin import Description, Plugin
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, Choice, as_typed, in_order
from autotune.schema.trainer import TrainerSettings


def with_plugins(
    problem: Problem, composed: Composed, trainer: TrainerSettings
) -> tuple[Problem, list[str]]:
    """Return the problem with the config's plug-ins, and notes. Raise BadInput if one is broken."""
    notes = []
    if AUTO in as_list(composed.config["recipe"].get("technique")):
        notes.append("recipe.technique=auto tries no plug-in, since only one that is named is run.")
    is_typed_by_name = _named_techniques(composed)
    if not is_typed_by_name:
        return problem, notes
    _check_trainer(next(iter(is_typed_by_name)), problem, trainer)
    plugins = tuple(_plugin(name, typed, composed) for name, typed in is_typed_by_name.items())
    problem = replace(problem, plugins=plugins)
    for plugin in plugins:
        technique = problem.technique(plugin.name)
        _check_needed_values(plugin, technique)
        notes += _notes_on_matrices(technique, problem)
    if unrun := [plugin.name for plugin in plugins if plugin.record]:
        notes.append(
            f"The stored sweep's record stands for {', '.join(unrun)}, whose code is not run. "
            f"recipe.technique={unrun[0]} runs it, if --config-dir or a package has it."
        )
    return problem, notes


def with_needed_precisions(axes: Axes, problem: Problem) -> Axes:
    """Return axes of the device's default precision, with another for each technique that needs it.

    Other fields find their default by the rules, but this one's is settled before the rules.
    """
    default = problem.cluster.default_precision
    techniques = axes["technique"] or (None,)
    precisions = {precision_for(problem, technique, default) for technique in techniques}
    return axes | {"precision": in_order(precisions)}


def _named_techniques(composed: Composed) -> dict[str, bool]:
    """Return the techniques in the config, each with whether it was on the command line."""
    config = composed.config
    named: list[tuple[Choice, bool]] = []
    for key in TECHNIQUE_KEYS:
        values = as_list(config[key.partition(".")[0]].get("technique"))
        named += [(value, key in composed.typed) for value in values]
    for text in config["cases"].values():
        with suppress(BadInput):  # The error is given with the case's name when the case is built.
            value = parse_case(text).values.get("recipe.technique")
            named.append((recipe_value("technique", value), False))
    is_typed_by_name: dict[str, bool] = {}
    for value, is_typed in named:
        if value not in (None, AUTO):
            name = str(recipe_value("technique", value))
            is_typed_by_name[name] = is_typed or is_typed_by_name.get(name, False)
    return is_typed_by_name


def _plugin(name: str, is_typed: bool, composed: Composed) -> Plugin:
    stored = composed.stored_plugins.get(name)
    if not (is_typed or composed.trains):
        if stored:
            return stored
        if composed.is_stored:
            raise BadInput(
                f"The sweep has no record of its plug-in {name}, and opening it runs none. "
                "Take its config.yaml and best.yaml from a copy of the sweep. Or, for `plan`, "
                f"`explain` or `export`, add recipe.technique={name}, which runs it."
            )
    found = find_plugin(name, composed.config_dir)
    if found:
        return found
    if stored and not composed.trains:
        return stored
    if stored:
        raise BadInput(
            f"This needs the sweep's plug-in {name}, which was {stored.path}. Add the --config-dir "
            f"that has {name}.py, or install its package. `autotune report` needs neither."
        )
    raise missing_plugin(name, composed.config_dir)


def _check_trainer(name: str, problem: Problem, trainer: TrainerSettings) -> None:
    rule = f"recipe.technique={name} is a plug-in, which only the built-in trainer runs"
    if trainer.capabilities.runs_own_command:
        raise BadInput(f"{rule}, and not your own command. Leave out one or the other.")
    if not problem.framework.built_in:
        raise BadInput(
            f"{rule}, and not framework={problem.framework.name}. "
            "Use framework=native, or leave out the technique."
        )


def _check_needed_values(plugin: Plugin, technique: Description) -> None:
    """Raise BadInput if a value in `needs` is none that its field can have, as it is written."""
    for field, values in technique.needs:
        subject = f"In the plug-in {plugin.name} ({plugin.path}): needs[{field!r}] has"
        for value in values:
            try:
                standard = recipe_value(field, value)
            except BadInput as error:
                raise BadInput(f"{subject} {value!r}. {error}") from error
            if standard != value:
                raise BadInput(f"{subject} {value!r}. Write it as {standard!r}.")


def _notes_on_matrices(technique: Description, problem: Problem) -> Iterator[str]:
    model = problem.model
    paths = list(model.stack.matrices)
    idle = [pattern for pattern in technique.matrices if not matching(paths, pattern)]
    if 0 < len(idle) < len(technique.matrices):
        yield f"{model.name} has no matrix {as_typed(*idle)} for {technique.name} to change."
