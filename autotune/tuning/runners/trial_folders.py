"""Each run has a folder of its own in the sweep's `trials/`."""

from itertools import count
from pathlib import Path

from autotune.schema.sweep_files import TRIALS


def new_folder(sweep: Path, name: int | str) -> Path:
    """Return an unused path for a run. Trial 3 gets 03, and its later runs 03-2, 03-3 and so on."""
    first = sweep / TRIALS / (f"{name:02}" if isinstance(name, int) else name)
    if not first.exists():
        return first
    later = (first.with_name(f"{first.name}-{run}") for run in count(2))
    return next(folder for folder in later if not folder.exists())
