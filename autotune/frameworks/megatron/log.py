"""Megatron logs a step's time in one line, and its memory in another."""

import re

from autotune.frameworks.launch import Launch
from autotune.frameworks.log_format import NUMBER, LogFormat

STEP_LINE = (
    r"iteration\s+(?P<step>\d+)/\s*\d+ \|"
    r".*?elapsed time per iteration \(ms\): (?P<step_time_ms>[\d.]+)"
    r"(?:.*?global batch size:\s*(?P<global_batch>\d+))?"
    rf"(?:.*?lm loss: (?P<loss>{NUMBER}))?"
    rf"(?:.*?grad norm: (?P<grad_norm>{NUMBER}))?"
)
MEMORY_LINE = r"\(after \d+ iterations\) memory \(MB\).*?max reserved: (?P<peak_mib>[\d.]+)"
LOG_FORMATS = (
    LogFormat(
        re.compile(f"{STEP_LINE}|{MEMORY_LINE}"),
        markers=("elapsed time per iteration", "memory (MB)"),
    ),
)


def logging_every_step(launch: Launch) -> Launch:
    """Return the launch with both lines logged for every step."""
    return launch.with_flags({"log-interval": 1, "log-memory-interval": 1})
