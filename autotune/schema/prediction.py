"""A prediction is what a recipe is expected to give, before it runs."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A prediction gives a recipe's speed, its peak memory on a device and its chance to fit."""

    step_time_s: float
    tokens_per_s_per_device: float
    peak_bytes: int
    fit_probability: float
