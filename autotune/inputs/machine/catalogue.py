"""Find a device or a cloud instance of the catalogue, conf/cluster, by any of its names.

This needs only PyYAML, so that scripts/gpu_check can use it on a machine without Hydra.
"""

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from autotune.inputs.sizes import parse_bytes

Entry = Mapping[str, Any]
"""The keys of one file of the catalogue."""

# These say who makes or rents a part, and not which part it is. SageMaker's names start with `ml.`.
BRAND_WORDS = re.compile(
    r"\b(nvidia|amd|intel|apple|tesla|geforce|instinct|radeon|blackwell|generation|oam|hbm\de?"
    r"|aws|gcp|azure|ml|standard)\b|\b(rtx|rx)(?=\b|\d|a\d|pro)"
)
MEMORY_SIZE = re.compile(r"(?<=\s)(\d+) ?(gib|gb|g)\b")
FORM_FACTOR = re.compile(r"\b(sxm|pcie)\d?\b")
LABEL_TOLERANCE = 0.08  # a label of 48 GB stands for anything from 45 GiB to 48 GiB


class PartName(NamedTuple):
    """A name in its parts: A100-SXM4-80GB is the model a100, in the form sxm, with 80 GB."""

    model: str
    form: str | None
    memory_gb: int | None

    @classmethod
    def of(cls, name: str) -> "PartName":
        """Return the parts of a name, however it is spelt."""
        words = re.sub(r"[\W_]+", " ", name.lower())
        form = FORM_FACTOR.search(words)
        memory = MEMORY_SIZE.search(words)
        for pattern in (FORM_FACTOR, MEMORY_SIZE, BRAND_WORDS):
            words = pattern.sub(" ", words)
        return cls(
            model=words.replace(" ", ""),
            form=form[1] if form else None,
            memory_gb=int(memory[1]) if memory else None,
        )

    def allows(self, entry: Entry) -> bool:
        """Return whether the entry has the form and the memory that this name states, if any."""
        form = "pcie" if entry.get("topology") == "pcie" else "sxm"
        if self.form not in (None, form):
            return False
        if self.memory_gb is None:
            return True
        if "memory" not in entry:
            return False
        memory_gb = parse_bytes("cluster.memory", entry["memory"]) / 1e9
        return abs(memory_gb / max(1, self.memory_gb) - 1) < LABEL_TOLERANCE


@cache
def entry_paths() -> dict[str, Path]:
    """Return the file of each entry, by its name. No file is read."""
    folder = Path(str(files("autotune.conf"))) / "cluster"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


@cache
def entry_of(name: str) -> Entry:
    """Return the keys that an entry's own file states."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    entry: Entry = yaml.load(entry_paths()[name].read_text(encoding="utf-8"), loader)
    return entry


def is_instance(name: str) -> bool:
    """Return whether this is the name of a cloud instance, whose file names another's device."""
    return name in entry_paths() and entry_of(name)["device"] != name


def device_names() -> list[str]:
    """Return the names of the entries that are not cloud instances."""
    return [name for name in entry_paths() if not is_instance(name)]


def entries_called(name: str) -> list[str]:
    """Return the entries that a name may mean: one for `H100 SXM`, and four for `a100`.

    The whole name counts, so an RTX 4060 Ti is not an RTX 4060.
    """
    parts = PartName.of(name)
    of_the_model = entries_of_model(parts.model)
    if not of_the_model:  # A driver may use a name that is nothing like ours.
        return [entry for entry in entry_paths() if parts in _driver_names(entry)]
    by_driver_name = [entry for entry in of_the_model if parts in _driver_names(entry)]
    # A driver's name need not say the form, as in H100 80GB HBM3, or it may give the host's memory.
    return by_driver_name or [entry for entry in of_the_model if parts.allows(entry_of(entry))]


def entries_of_model(model: str) -> list[str]:
    """Return the entries that differ from this model only in form or memory. No file is read."""
    return [entry for entry in entry_paths() if PartName.of(entry).model == model]


def _driver_names(entry: str) -> list[PartName]:
    return [PartName.of(name) for name in entry_of(entry).get("driver_names", ())]
