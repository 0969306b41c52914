"""This describes the Hugging Face Trainer as a target."""

from autotune.frameworks.blocks import ALL_BLOCKS
from autotune.frameworks.deepspeed.quantisation import QUANTISATION_CAUTIONS
from autotune.frameworks.targets import Target
from autotune.frameworks.transformers.arguments import logging_every_step
from autotune.frameworks.transformers.export import SCRIPT_FIELDS, WRITTEN_FIELDS, export
from autotune.frameworks.transformers.limits import LIMITS, unsupported_settings

TARGET = Target(
    name="transformers",
    release="transformers 5.27 and Accelerate 1.16",
    write=export,
    recipe_fields=(*WRITTEN_FIELDS, *SCRIPT_FIELDS),
    blocks=ALL_BLOCKS,
    writes_the_model=False,
    # The scripts of diffusers have loops of their own, which take none of these flags.
    tasks=("lm", "dpo", "reward", "grpo", "mlm", "classify"),
    left_to_the_script=SCRIPT_FIELDS,
    limits=LIMITS,
    cautions=QUANTISATION_CAUTIONS,
    unsupported_settings=unsupported_settings,
    logging_every_step=logging_every_step,
    checkpoint_advice="FSDP and DDP store the optimizer's state differently",
)
