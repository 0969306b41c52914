"""Install the hook. It imports nothing heavy: each part waits until the user imports its library.

A trial sets both variables. The tuned command sets only the arguments, and then trains for real.
"""

import json
import os
from pathlib import Path
from types import ModuleType

from . import arguments, isolation
from .patching import after_import
from .trial import Trial

# DeepSpeed passes a variable to other nodes only if its name begins with one of a few words.
TRIAL_VARIABLE = "PYTHON_AUTOTUNE_TRIAL"
"""It holds the path of the trial's description."""
ARGUMENTS_VARIABLE = "PYTHON_AUTOTUNE_ARGUMENTS"
"""It holds the path of the changes to Trainer's arguments that are written in the user's code."""


def install() -> None:
    """Install the parts of the hook that the environment asks for."""
    if os.environ.get(ARGUMENTS_VARIABLE):
        arguments.override(**json.loads(Path(os.environ[ARGUMENTS_VARIABLE]).read_bytes()))
    if not os.environ.get(TRIAL_VARIABLE):
        return
    trial = Trial.read(Path(os.environ[TRIAL_VARIABLE]))
    trial.mark_process()
    isolation.isolate(trial)
    origins = arguments.record_origins()

    def watch_trainer(module: ModuleType) -> None:
        from .trainer import watch

        watch(module.Trainer, trial, origins)

    def watch_loop(_: ModuleType) -> None:
        from .loop import watch

        watch(trial)

    # A script that seeds nothing must still start every trial from the same weights.
    after_import("torch", lambda torch: torch.manual_seed(0))
    after_import("transformers.trainer", watch_trainer)
    if trial.times_any_loop:
        after_import("torch", watch_loop)
