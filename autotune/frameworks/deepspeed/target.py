"""This describes DeepSpeed as a target."""

from autotune.frameworks.blocks import ALL_BLOCKS
from autotune.frameworks.deepspeed.export import SCRIPT_FIELDS, WRITTEN_FIELDS, export
from autotune.frameworks.deepspeed.limits import LIMITS
from autotune.frameworks.deepspeed.log import LOG_FORMATS, logging_every_step
from autotune.frameworks.deepspeed.quantisation import QUANTISATION_CAUTIONS
from autotune.frameworks.targets import Target

TARGET = Target(
    name="deepspeed",
    release="DeepSpeed 0.20.3",
    write=export,
    recipe_fields=(*WRITTEN_FIELDS, *SCRIPT_FIELDS),
    blocks=ALL_BLOCKS,
    writes_the_model=False,
    left_to_the_script=SCRIPT_FIELDS,
    limits=LIMITS,
    cautions=QUANTISATION_CAUTIONS,
    log_formats=LOG_FORMATS,
    logging_every_step=logging_every_step,
    checkpoint_advice="Convert it to a universal checkpoint first",
    needs_gpus=False,
)
