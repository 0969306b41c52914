"""Describe the user's own command in a plan: how it runs today, and how to measure it."""

import shlex
from collections.abc import Sequence

from autotune.inputs.commands.request import AXIS_GROUPS
from autotune.planning.estimate import Estimate
from autotune.schema.units import format_bytes, rounded


def describe_yours(yours: Estimate, best: Estimate) -> str:
    """Return how the command is expected to run as it stands, beside the best recipe."""
    prediction = yours.prediction
    text = (
        f"{yours.name}: {rounded(prediction.tokens_per_s_per_device)} tokens/s/device, "
        f"peak {format_bytes(prediction.peak_bytes)}"
    )
    if prediction.fit_probability < 0.5:
        return f"{text}, which is unlikely to fit"
    return (
        f"{text}. The best is {prediction.step_time_s / best.prediction.step_time_s:.2f}x as fast"
    )


def sweep_arguments(words: Sequence[str], command: Sequence[str]) -> str:
    """Return what to type after `autotune sweep` to measure the command that was planned."""
    choices = [word for word in words if word.startswith(("recipe.", *AXIS_GROUPS))]
    return shlex.join([*choices, "--", *command])
