"""Python imports this file as it starts, if the file's folder is on PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_hidden_sitecustomize() -> None:
    """Run the user's own sitecustomize, which this one hides."""
    here = Path(__file__).parent.resolve()
    others = [folder for folder in sys.path if Path(folder).resolve() != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


importlib.import_module("autotune_hook.attach.install").install()
_run_hidden_sitecustomize()
