"""Find plug-ins in --config-dir and among the entry points. To list them runs none."""

import ast
import sys
from contextlib import redirect_stdout, suppress
from importlib.metadata import EntryPoint, entry_points
from importlib.util import decode_source, find_spec
from pathlib import Path

from autotune.schema.errors import BadInput, suggest
from autotune.schema.plugin import PLUGIN_NAME, Plugin

ENTRY_POINT_GROUP = "autotune.techniques"


def available_plugins(config_dir: Path | None) -> dict[str, str]:
    """Return a line about each plug-in that can be named, by its name."""
    lines = {
        entry.name: f"From {_release_of(entry)}." for entry in entry_points(group=ENTRY_POINT_GROUP)
    }
    for path in sorted(config_dir.glob("*.py")) if config_dir else ():
        with suppress(BadInput):
            source = _source_of(path)
            if "Technique" in source:  # The folder may hold other scripts too.
                lines[path.stem] = _summary_of(source)
    return {name: line for name, line in lines.items() if PLUGIN_NAME.fullmatch(name)}


def find_plugin(name: str, config_dir: Path | None) -> Plugin | None:
    """Return the plug-in of this name, if there is one. A file hides an entry point."""
    if config_dir and (config_dir / f"{name}.py").is_file():
        path = config_dir.resolve() / f"{name}.py"
        return Plugin(name=name, path=str(path), source=_source_of(path))
    entries = list(entry_points(group=ENTRY_POINT_GROUP, name=name))
    if len(entries) > 1:
        raise BadInput(
            f"{' and '.join(map(_release_of, entries))} each have a plug-in called {name}. "
            f"Uninstall one, or put the one that you mean in --config-dir as {name}.py."
        )
    return _installed(entries[0]) if entries else None


def missing_plugin(name: str, config_dir: Path | None) -> BadInput:
    """Return the error for a name that no plug-in has."""
    where = f"{config_dir} has no {name}.py" if config_dir else f"no --config-dir has {name}.py"
    message = (
        f"recipe.technique={name} is not a plug-in: {where}, "
        f"and no installed package has it in the entry points {ENTRY_POINT_GROUP}."
    )
    if name.lower() in ("none", "off"):
        return BadInput(f"{message} For no technique, use null.")
    names = available_plugins(config_dir)
    return BadInput(f"{message} {suggest(name, names)}" if names else message)


def _installed(entry: EntryPoint) -> Plugin:
    subject = f"The plug-in {entry.name} of {_release_of(entry)} is {entry.value}"
    advice = "Install that package again."
    try:
        with redirect_stdout(sys.stderr):  # What they print must stay out of --json.
            spec = find_spec(entry.module)  # This imports the packages above it, as the user asked.
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {error}"
        raise BadInput(f"{subject}, which cannot be imported ({reason}). {advice}") from error
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise BadInput(f"{subject}, which has no .py file. {advice}")
    plugin = Plugin(
        name=entry.name,
        path=str(spec.origin),
        source=_source_of(Path(str(spec.origin))),
        package=spec.parent or "",
        release=_release_of(entry),
    )
    if entry.attr and entry.attr != (found := type(plugin.technique).__name__):
        raise BadInput(
            f"{subject}, but the class with name = {entry.name!r} is {found}. "
            f"Make the entry point {entry.module}:{found}, or {entry.module} alone."
        )
    return plugin


def _release_of(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else "an installed package"


def _source_of(path: Path) -> str:
    try:
        return decode_source(path.read_bytes())
    except OSError as error:
        raise BadInput(f"The plug-in {path} cannot be read: {error.strerror}.") from error
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise BadInput(f"The plug-in {path} is not UTF-8 text. Save it as UTF-8.") from error


def _summary_of(source: str) -> str:
    """Return the first line of the module's docstring."""
    try:
        docstring = ast.get_docstring(ast.parse(source)) or ""
    except (SyntaxError, ValueError):  # Naming it will say what is wrong.
        return ""
    return docstring.partition("\n")[0]
