"""Find the fastest way to train a model on a cluster, with a few short real trials."""

from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "Asked",
    "AutotuneError",
    "BadInput",
    "NothingFits",
    "Observer",
    "Plan",
    "PredictedTable",
    "SweepResult",
    "Told",
    "ask",
    "plan",
    "predict",
    "sweep",
    "tell",
]

if TYPE_CHECKING:
    from autotune.api import (
        Asked,
        AutotuneError,
        BadInput,
        NothingFits,
        Observer,
        Plan,
        PredictedTable,
        SweepResult,
        Told,
        ask,
        plan,
        predict,
        sweep,
        tell,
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
