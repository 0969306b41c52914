"""This describes torchtitan as a target."""

from autotune.frameworks.targets import Target
from autotune.frameworks.torchtitan.export import (
    VARIED_KEYS,
    WRITTEN_BLOCKS,
    WRITTEN_FIELDS,
    export,
    logging_every_step,
)
from autotune.frameworks.torchtitan.limits import LIMITS, unsupported_settings
from autotune.frameworks.torchtitan.log import LOG_FORMATS
from autotune.frameworks.torchtitan.releases import CAUTIONS

TARGET = Target(
    name="torchtitan",
    release="torchtitan 0.4.0 or 0.3.0",
    write=export,
    recipe_fields=WRITTEN_FIELDS,
    blocks=WRITTEN_BLOCKS,
    varied_keys=VARIED_KEYS,
    limits=LIMITS,
    cautions=CAUTIONS,
    unsupported_settings=unsupported_settings,
    log_formats=LOG_FORMATS,
    logging_every_step=logging_every_step,
    checkpoint_advice=(
        "torchtitan reshards the weights, but the data loader's state needs the same dp"
    ),
)
