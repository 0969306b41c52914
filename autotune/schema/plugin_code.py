"""Run a plug-in's source as a module of its own, and say where in it anything goes wrong."""

import hashlib
import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from io import StringIO
from types import ModuleType
from typing import TYPE_CHECKING

from autotune.schema.errors import BadInput
from autotune.schema.technique import Technique

if TYPE_CHECKING:
    from autotune.schema.plugin import Plugin

# Each plug-in that this process has run, by the name of its module.
_PLUGINS: dict[str, "Plugin"] = {}


class BrokenContract(Exception):
    """A plug-in declares or returns what `Technique` does not allow."""


def technique_in(plugin: "Plugin") -> Technique:
    """Return the technique that the plug-in defines, or raise BadInput. Its code runs only once."""
    # Tracebacks and `inspect` then show this source, though the file be absent or since edited.
    lines = StringIO(plugin.source).readlines()
    linecache.cache[plugin.path] = (len(plugin.source), None, lines, plugin.path)
    return _instance(plugin)


@contextmanager
def blaming(plugin: "Plugin") -> Iterator[None]:
    """Turn any error of the plug-in into BadInput, and keep what it prints out of --json."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise BadInput(plugin_fault(error) or _fault(plugin, error, None)) from error


def plugin_fault(error: BaseException) -> str | None:
    """Return the error with the plug-in's file and line, or None if it passed through none."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, SystemExit):  # A signal's handler may exit in the middle of any code.
        frames = frames[-1:]
    for frame, line in reversed(frames):
        if plugin := _PLUGINS.get(frame.f_globals.get("__name__", "")):
            return _fault(plugin, error, line)
    return None


def _fault(plugin: "Plugin", error: BaseException, line: int | None) -> str:
    reason = f"{type(error).__name__}: {error}"
    if isinstance(error, BadInput | BrokenContract):
        reason = str(error)
    elif isinstance(error, SystemExit):
        reason = f"it calls sys.exit({error.code!r}), which a plug-in must not."
    elif isinstance(error, ImportError):
        reason += ". A plug-in is one file, and can import only what is installed."
    elif isinstance(error, SyntaxError) and error.filename == plugin.path:
        line, reason = error.lineno, f"{type(error).__name__}: {error.msg}"
    where = f"{plugin.path}, line {line}" if line else plugin.path
    return f"In the plug-in {plugin.name} ({where}): {reason}"


@cache
def _instance(plugin: "Plugin") -> Technique:
    with blaming(plugin):
        return _class_named(plugin.name, _module_of(plugin))()


def _module_of(plugin: "Plugin") -> ModuleType:
    # A worker outlives a trial, so each version of each plug-in has a module of its own.
    identity = repr((plugin, plugin.source)).encode()
    name = f"autotune_technique_{hashlib.sha256(identity).hexdigest()[:16]}"
    module = module_from_spec(ModuleSpec(name, loader=None, origin=plugin.path))
    module.__file__ = plugin.path
    if plugin.package:  # Python warns of a package that differs from the spec's.
        module.__package__, module.__spec__ = plugin.package, None
    sys.modules[name] = module  # dataclasses, pickle and torch.compile look it up by its name
    _PLUGINS[name] = plugin
    exec(compile(plugin.source, plugin.path, "exec", dont_inherit=True), vars(module))
    return module


def _class_named(name: str, module: ModuleType) -> type[Technique]:
    classes = dict.fromkeys(
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Technique) and value is not Technique
    )
    if not classes:
        raise BrokenContract("it has no subclass of autotune.schema.technique.Technique.")
    named = [found for found in classes if getattr(found, "name", None) == name]
    if len(named) > 1:
        listed = " and ".join(found.__name__ for found in named)
        raise BrokenContract(f"{listed} have the same name. Give only one of them {name!r}.")
    if not named:
        last = list(classes)[-1]
        has = f"has name = {last.name!r}" if hasattr(last, "name") else "has no name"
        raise BrokenContract(
            f"{last.__name__} {has}. It needs name = {name!r}, as its file or entry point has."
        )
    return named[0]
