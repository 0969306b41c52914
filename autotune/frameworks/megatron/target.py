"""This describes Megatron-LM as a target."""

from autotune.frameworks.megatron.cautions import CAUTIONS
from autotune.frameworks.megatron.export import VARIED_KEYS, WRITTEN_BLOCKS, WRITTEN_FIELDS, export
from autotune.frameworks.megatron.kept import unsuited_settings
from autotune.frameworks.megatron.limits import LIMITS, unsupported_settings
from autotune.frameworks.megatron.log import LOG_FORMATS, logging_every_step
from autotune.frameworks.targets import Target

TARGET = Target(
    name="megatron",
    release="Megatron Core 0.21.0",
    write=export,
    recipe_fields=WRITTEN_FIELDS,
    blocks=WRITTEN_BLOCKS,
    varied_keys=VARIED_KEYS,
    limits=LIMITS,
    cautions=CAUTIONS,
    unsupported_settings=unsupported_settings,
    log_formats=LOG_FORMATS,
    logging_every_step=logging_every_step,
    unsuited_settings=unsuited_settings,
    checkpoint_advice=(
        "Only Megatron's torch_dist format is resharded, the optimizer's state not always, "
        "and FSDP has a format of its own"
    ),
)
