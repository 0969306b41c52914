"""Megatron logs a step's time in one line, and its memory in another."""

import re

from autotune.frameworks.launch import Launch
from autotune.frameworks.log_format import NUMBER, LogFormat

STEP_LINE = (
    r"iteration\s+(?P<step>\d+)/\s*\d+ \|"
    r".*?elapsed time per iteration "
    r"(?:\(ms\): (?P<step_time_ms>[\d.]+)|\(s\): (?P<step_time_s>[\d.]+))"
    r"(?:.*?global batch size:\s*(?P<global_batch>\d+))?"
    rf"(?:.*?lm loss: (?P<loss>{NUMBER}))?"
    rf"(?:.*?grad norm: (?P<grad_norm>{NUMBER}))?"
)
MEMORY_LINE = r"\(after \d+ iterations\) memory \(MB\).*?max reserved: (?P<peak_mib>[\d.]+)"
# Megatron Bridge counts in units of 10^9 bytes.
BRIDGE_MEMORY_LINE = (
    r"\(after \d+ iterations\) memory \(GB\)"
    rf"(?:.*?mem-max-allocated-gigabytes: (?P<allocated_gb>{NUMBER}))?"
    rf"(?:.*?mem-max-reserved-gigabytes: (?P<peak_gb>{NUMBER}))?"
)
LOG_FORMATS = (
    LogFormat(
        re.compile(f"{STEP_LINE}|{MEMORY_LINE}|{BRIDGE_MEMORY_LINE}"),
        markers=("elapsed time per iteration", "memory (MB)", "memory (GB)"),
    ),
)
EVERY_STEP_FLAGS = {"log-interval": 1, "log-memory-interval": 1}


def logging_every_step(launch: Launch) -> Launch:
    """Return the launch with both lines logged for every step."""
    return launch.with_flags(EVERY_STEP_FLAGS)
