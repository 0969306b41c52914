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
from typing import NamedTuple

from autotune.schema.errors import BadInput
from autotune.schema.technique import Technique


class PluginCode(NamedTuple):
    """This is all that is needed to run a plug-in. `Plugin` describes the fields."""

    name: str
    path: str
    source: str
    package: str


class BrokenContract(Exception):
    """A plug-in declares or returns what `Technique` does not allow."""


def technique_in(code: PluginCode) -> Technique:
    """Return the technique that the code defines, or raise BadInput. The code runs only once."""
    # Tracebacks and `inspect` then show this source, though the file be absent or since edited.
    lines = StringIO(code.source).readlines()
    linecache.cache[code.path] = (len(code.source), None, lines, code.path)
    return _instance(code)


@contextmanager
def blaming(code: PluginCode) -> Iterator[None]:
    """Turn any error of the plug-in into BadInput, and keep what it prints out of --json."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except BrokenContract as error:
        raise BadInput(f"In the plug-in {code.name} ({code.path}): {error}") from error
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == code.path]
        reason = f"{type(error).__name__}: {error}"
        if isinstance(error, BadInput):
            reason = str(error)
        if isinstance(error, SyntaxError) and error.filename == code.path:
            lines, reason = [error.lineno], f"{type(error).__name__}: {error.msg}"
        where = f"{code.path}, line {lines[-1]}" if lines else code.path
        message = f"In the plug-in {code.name} ({where}): {reason}"
        if isinstance(error, ImportError):
            message += ". A plug-in is one file, and can import only what is installed."
        raise BadInput(message) from error


@cache
def _instance(code: PluginCode) -> Technique:
    with blaming(code):
        return _class_named(code.name, _module_of(code))()


def _module_of(code: PluginCode) -> ModuleType:
    # A worker outlives a trial, so each version of each plug-in has a module of its own.
    name = f"autotune_technique_{hashlib.sha256(repr(code).encode()).hexdigest()[:16]}"
    spec = ModuleSpec(name, loader=None, origin=code.path)
    module = module_from_spec(spec)
    module.__file__ = code.path
    if code.package:  # Python warns of a package that differs from the spec's.
        module.__package__, module.__spec__ = code.package, None
    sys.modules[name] = module  # dataclasses, pickle and torch.compile look it up by its name
    exec(compile(code.source, code.path, "exec", dont_inherit=True), vars(module))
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
