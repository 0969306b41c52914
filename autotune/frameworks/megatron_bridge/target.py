"""This describes Megatron Bridge as a target. It runs what Megatron-LM runs."""

from dataclasses import replace

from autotune.frameworks.megatron.cautions import CORE_CAUTIONS
from autotune.frameworks.megatron.target import TARGET as MEGATRON
from autotune.frameworks.megatron_bridge.export import export, logging_every_step
from autotune.frameworks.megatron_bridge.limits import LIMITS

TARGET = replace(
    MEGATRON,
    name="megatron-bridge",
    release="Megatron Bridge 0.8.0",
    write=export,
    limits=LIMITS,
    cautions=CORE_CAUTIONS,
    log_formats=(),  # Megatron's formats read its log.
    logging_every_step=logging_every_step,
    unsuited_settings=None,
)
