"""Every run has a deadline, which by default follows from its predicted time."""

import math
from pathlib import Path

from autotune.schema.errors import BadInput
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.trainer import TrainerSettings
from autotune.storage.lost_time import lost_device_s
from autotune.tuning.runners.protocol import StartupTimes

DEADLINE_TO_COMPILE_S = 300
DEADLINE_PER_PREDICTED_S = 20


def deadline_s(
    trainer: TrainerSettings, startup: StartupTimes, recipe: Recipe, step_time_s: float
) -> float:
    """Return the seconds that a run may take, if its steps are expected to take `step_time_s`."""
    if trainer.timeout_s:
        return trainer.timeout_s
    compilations = recipe.pp if recipe.compile else 0  # stages compile one after another
    if recipe.optimizer.endswith("8bit"):
        compilations += 1
    before_steps_s = startup.allowed_s + DEADLINE_TO_COMPILE_S * compilations
    predicted_s = trainer.steps * step_time_s
    return before_steps_s + DEADLINE_PER_PREDICTED_S * predicted_s


def first_run_allowance_s(request: Request, sweep: Path, devices: int) -> float:
    """Return the seconds that `search.gpu_hours` leaves a first run. Raise BadInput if none."""
    gpu_hours = request.search.gpu_hours
    if not gpu_hours:
        return math.inf
    left_device_s = gpu_hours * 3600 - lost_device_s(sweep)
    if left_device_s <= 0:
        raise BadInput(f"search.gpu_hours={gpu_hours:g} went to first runs that failed. Raise it.")
    return left_device_s / devices
