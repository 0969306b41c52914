"""List the keys that can be typed and the words that each takes, for a shell to complete."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from autotune.inputs.config.keys import KEYS, SECTIONS
from autotune.schema import offload
from autotune.schema.recipe import as_typed

KEYS_OF_PATHS = (
    "out",
    "baseline",
    "job.data",
    "job.dataset",
    "job.lengths",
    "job.tokenizer",
    "plan.prices",
    "search.history",
    "cluster.disk_path",
    "cluster.nccl_tests",
    "launcher.container_image",
)
# These are filled in for the user, or are set through the keys under them.
KEYS_NOT_TYPED = "cluster.device", "cluster.pools", "job.stated", "recipe.extra", "baseline.extra"
# A field's type does not name these words, since they are resolved or checked as it is read.
UNTYPED_VALUES = {
    "cluster.devices": ("auto", "min"),
    "job.adapter": ("full",),
    "job.global_batch": ("auto",),
    "job.seq_len": ("auto", "max"),
    "job.task": ("auto",),
    "job.tokenizer": ("estimate",),
    "model.reduced": ("false", "true"),
    "recipe.micro_batch": ("max",),
    "recipe.offload": ("none", *offload.WORDS),
    "recipe.zero": ("0", "1", "2", "3"),
}


def settable_keys() -> list[str]:
    """Return the keys that a command line may set."""
    return [key for key in KEYS if key not in KEYS_NOT_TYPED]


def values_of(key: str) -> list[str]:
    """Return the words that a key takes. There are none for most numbers and for free text."""
    section, _, name = key.partition(".")
    values = list(UNTYPED_VALUES.get(key, ()))
    if section in SECTIONS and name in (field.name for field in fields(SECTIONS[section])):
        values += _words_of(get_type_hints(SECTIONS[section])[name])
    if section == "recipe" and values:
        values.append("auto")
    return values


def _words_of(annotation: Any) -> Iterator[str]:
    if annotation is bool:
        yield from ("false", "true")
    elif get_origin(annotation) is Literal:
        yield from map(as_typed, get_args(annotation))
    else:
        for part in get_args(annotation):
            yield from _words_of(part)
