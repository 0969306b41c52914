"""A sweep's configs record each plug-in as data, in their section `plugins`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from autotune.frameworks.native.export import RUN_FILE
from autotune.inputs.files import exists, read_mapping
from autotune.schema.errors import BadInput
from autotune.schema.plugin import Plugin, PluginRecord, Recorded, digest_of_source
from autotune.schema.problem import Problem
from autotune.schema.sweep_files import BEST_RUN, CONFIG, MANIFEST, TRIALS

PLUGINS = "plugins"


def plugins_section(problems: Sequence[Problem]) -> dict[str, Any]:
    """Return the section for these problems' config, or nothing if they have no plug-in."""
    records = {plugin.name: asdict(_record_of(plugin, problems)) for plugin in problems[0].plugins}
    return {PLUGINS: json.loads(json.dumps(records))} if records else {}


def stored_plugins(section: Any, config: Path) -> dict[str, Plugin]:
    """Return the plug-ins that a config's section records, by name. None of them can be run."""
    damaged = f"{config} has a damaged section {PLUGINS}. Take the file from a copy of the sweep."
    try:
        records = TypeAdapter(dict[str, PluginRecord]).validate_python(section)
    except (ValidationError, BadInput) as error:
        raise BadInput(damaged) from error
    if not all(record.models for record in records.values()):
        raise BadInput(damaged)
    return {name: _plugin_of(name, record, config) for name, record in records.items()}


def plugins_beside(file: Path) -> tuple[Plugin, ...]:
    """Return the recorded plug-ins of the sweep whose file this is, if it is a sweep's."""
    config = file.parent / CONFIG
    if exists(file.parent / MANIFEST):
        with suppress(BadInput):  # A row that needs one will say so.
            if section := read_mapping(config).get(PLUGINS):
                return tuple(stored_plugins(section, config).values())
    return ()


def _record_of(plugin: Plugin, problems: Sequence[Problem]) -> PluginRecord:
    first = plugin.describe(problems[0])
    models = [
        Recorded(
            model=problem.model.name,
            parameters=problem.model.parameters,
            description=plugin.describe(problem),
        )
        for problem in problems
    ]
    is_alike = all(recorded.description == first for recorded in models)
    kept = tuple(models[:1] if is_alike else models)
    return PluginRecord(path=plugin.path, sha256=plugin.sha256, release=plugin.release, models=kept)


def _plugin_of(name: str, record: PluginRecord, config: Path) -> Plugin:
    """Return the plug-in with its text from one of the sweep's run files, to be passed on unrun."""
    plugin = Plugin(name=name, path=record.path, source="", release=record.release, record=record)
    for path in (config.with_name(BEST_RUN), *config.parent.glob(f"{TRIALS}/*/{RUN_FILE}")):
        with suppress(BadInput):
            match read_mapping(path):
                case {"plugin": {"source": str(source), "package": str(package)}}:
                    if digest_of_source(source) == plugin.sha256:
                        return replace(plugin, source=source, package=package)
    return plugin
