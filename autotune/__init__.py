"""Find the fastest way to train a model on a cluster, with a few short real trials."""

from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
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

if TYPE_CHECKING:
    from autotune.api import (
        Asked,
        AutotuneError,
        BadInput,
        Explanation,
        Exported,
        NothingFits,
        Observer,
        Plan,
        PredictedTable,
        PresetListing,
        Replays,
        Report,
        ResolvedConfig,
        Shapes,
        SweepResult,
        Told,
        Trained,
        ask,
        calibrate,
        config,
        explain,
        export,
        plan,
        predict,
        presets,
        replay,
        report,
        shape,
        sweep,
        tell,
        train,
        ui,
    )
else:

    def __getattr__(name: str) -> Any:
        """Return a name of the Python API, which is loaded at its first use.

        A trainer imports this package too, and may have nothing installed but torch.
        """
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import autotune.api

        return getattr(autotune.api, name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
