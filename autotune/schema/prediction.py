"""A prediction is what a recipe is expected to give, before it runs."""

from dataclasses import dataclass

SAFE_TO_FIT = 0.9
"""A recipe is safe if it is at least this likely to fit."""


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A prediction gives a recipe's speed, its peak memory on a device and its chance to fit."""

    step_time_s: float
    tokens_per_s_per_device: float
    peak_bytes: int
    fit_probability: float
