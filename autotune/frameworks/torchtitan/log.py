"""Torchtitan logs a step's loss, memory and speed in one line."""

import re

from autotune.frameworks.log_format import NUMBER, LogFormat

STEP_LINE = (
    r"(?<!validate )step:\s*(?P<step>\d+)"
    rf"\s+loss:\s*(?P<loss>-?{NUMBER})"
    rf"(?:\s+grad_norm:\s*(?P<grad_norm>{NUMBER}))?"
    r".*?memory:\s*(?P<peak_gib>[\d.]+)GiB"
    r".*?[tw]ps:\s*(?P<tokens_per_s_per_device>[\d,]+)"  # it was wps until late 2024
)
LOG_FORMATS = (LogFormat(re.compile(STEP_LINE), markers=("tps:", "wps:")),)
