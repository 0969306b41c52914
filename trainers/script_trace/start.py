"""The user's Python runs this file, which imports its package from where it lies."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

PACKAGE = "autotune_trainers"

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != here]
    sys.modules[PACKAGE] = ModuleType(PACKAGE)
    sys.modules[PACKAGE].__path__ = [str(here.parent)]
    importlib.import_module(f"{PACKAGE}.{here.name}.server").serve()
