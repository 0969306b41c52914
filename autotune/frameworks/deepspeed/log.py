"""DeepSpeed logs a step in one way under its pipeline engine, and in another without it."""

import json
import re
from dataclasses import replace

from autotune.frameworks.deepspeed.export import CONFIG
from autotune.frameworks.launch import Launch, as_json
from autotune.frameworks.log_format import NUMBER, LogFormat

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
    """Return the launch with a line logged for every step, which takes both of these settings."""
    config = json.loads(launch.files[CONFIG]) | {"steps_per_print": 1, "log_level": "INFO"}
    return replace(launch, files={CONFIG: as_json(config)})
