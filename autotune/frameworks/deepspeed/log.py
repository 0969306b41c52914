"""DeepSpeed logs a step in one way under its pipeline engine, and in another without it."""

import json
import re
from dataclasses import replace

from autotune.frameworks.deepspeed.config import CPU_ENVIRONMENT, adamw_section
from autotune.frameworks.deepspeed.export import CONFIG
from autotune.frameworks.launch import Launch, as_json
from autotune.frameworks.log_format import NUMBER, LogFormat
from autotune.frameworks.transformers import arguments as trainer_arguments

STEP_LINE = (
    r"global_step=(?P<step>\d+),"
    rf".*?CurrSamplesPerSec=(?P<samples_per_s>{NUMBER}),"
    r".*?MaxMemAllocated=(?P<allocated_gib>[\d.]+)GB"  # its GB are GiB
)
PIPELINE_STEP_LINE = (
    rf"steps: (?P<step>\d+) loss: (?P<loss>{NUMBER}) .*?iter time \(s\): (?P<step_time_s>[\d.]+)"
)
LOG_FORMATS = (
    LogFormat(re.compile(STEP_LINE), markers=("CurrSamplesPerSec",), unlogged_steps=2),
    LogFormat(re.compile(PIPELINE_STEP_LINE), markers=("iter time (s)",)),
)


def logging_every_step(launch: Launch) -> Launch:
    """Return the launch with a line logged for every step, which takes both of these settings.

    A trial must also start if the script has no optimizer. One that it has outranks the config's.
    """
    if launch.config != CONFIG:  # the Trainer silences DeepSpeed, and has a log of its own
        return trainer_arguments.logging_every_step(launch)
    config = json.loads(launch.files[CONFIG]) | {"steps_per_print": 1, "log_level": "INFO"}
    on_a_cpu = CPU_ENVIRONMENT.items() <= launch.environment.items()
    config.setdefault("optimizer", adamw_section({}, on_a_cpu=on_a_cpu))
    return replace(launch, files=launch.files | {CONFIG: as_json(config)})
