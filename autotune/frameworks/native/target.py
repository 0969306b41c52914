"""This describes the built-in trainer as a target."""

from autotune import __version__
from autotune.frameworks.native.export import export
from autotune.frameworks.native.limits import TRAINER_LIMITS
from autotune.frameworks.targets import Target
from autotune.schema.recipe import RECIPE_FIELDS

TARGET = Target(
    name="native",
    release=f"autotune {__version__}",
    write=export,
    recipe_fields=RECIPE_FIELDS,
    limits=tuple(TRAINER_LIMITS.values()),
    needs_gpus=False,
)
