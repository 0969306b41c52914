"""Each command is a function that takes the command line's settings, and prints nothing."""

from autotune.api.predictions import explain, export, plan, predict, replay, shape
from autotune.api.settings import Settings as Settings
from autotune.api.trials import ask, calibrate, sweep, tell, train
from autotune.api.viewing import Report, config, presets, report, ui
from autotune.inputs.config.preset_listing import PresetListing
from autotune.inputs.config.resolved import ResolvedConfig
from autotune.planning.explain import Explanation
from autotune.planning.export import Exported
from autotune.planning.plan import Plan
from autotune.planning.predict_table import PredictedTable
from autotune.planning.replay_results import Replays
from autotune.planning.shape import Shapes
from autotune.schema.errors import AutotuneError, BadInput, NothingFits
from autotune.schema.handouts import Asked, Told
from autotune.schema.observer import Observer
from autotune.schema.result import SweepResult
from autotune.schema.trained import Trained

__all__ = [
    "Asked",
    "AutotuneError",
    "BadInput",
    "Explanation",
    "Exported",
    "NothingFits",
    "Observer",
    "Plan",
    "PredictedTable",
    "PresetListing",
    "Replays",
    "Report",
    "ResolvedConfig",
    "Shapes",
    "SweepResult",
    "Told",
    "Trained",
    "ask",
    "calibrate",
    "config",
    "explain",
    "export",
    "plan",
    "predict",
    "presets",
    "replay",
    "report",
    "shape",
    "sweep",
    "tell",
    "train",
    "ui",
]
