"""Change a library as soon as the user's script has imported it."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


class _PatchingFinder:
    """This finder lets the others find a module, and patches the module once it has run."""

    def __init__(self) -> None:
        self.patches: dict[str, list[Patch]] = {}
        self._being_found: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.patches or name in self._being_found:
            return None
        self._being_found.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._being_found.remove(name)
        if spec is None or spec.loader is None:
            return None

        def run_and_patch(run: Patch, module: ModuleType) -> None:
            run(module)
            for patch in self.patches.pop(module.__name__, []):
                patch(module)

        wrap(spec.loader, "exec_module", run_and_patch)
        return spec


_FINDER = _PatchingFinder()


def after_import(name: str, patch: Patch) -> None:
    """Call `patch` with the module of this name, when and if it is imported."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.patches.setdefault(name, []).append(patch)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function or a method. `wrapper` gets the original, and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
