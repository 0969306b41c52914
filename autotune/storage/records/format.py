"""The stored form of the trials and repeats in `study.db`, and of the manifest in `sweep.json`.

Every key here is released. The keys are written as strings, so that no refactoring tool takes them
for the fields of the same name. To store something new, add a `NotRequired` key, and give older
records a default where it is read.

A model, a recipe and the gate's settings are stored whole. Their fields are config keys, which
never change, and a field that an older record lacks gets its default.
"""

# ruff: noqa: UP013  # TEMPORARY

from typing import Any, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from autotune.schema.gate import GateSettings
from autotune.schema.model import Model
from autotune.schema.outcome import Evidence, Fidelity, Status
from autotune.schema.readings import CollectiveKind, Purpose
from autotune.schema.recipe import Recipe

PredictionRecord = TypedDict(
    "PredictionRecord",
    {
        "step_time_s": float,
        "tokens_per_s_per_device": float,
        "peak_bytes": int,
        "fit_probability": float,
    },
)
FiguresRecord = TypedDict(
    "FiguresRecord",
    {
        "step_time_s": float,
        "step_time_spread_s": float | None,
        "tokens_per_s_per_device": float,
        "mfu": float,
        "peak_bytes": int,
        "time_evidence": Evidence,
        "memory_evidence": Evidence,
        "host_bytes": NotRequired[int],
        "disk_bytes": NotRequired[int],
    },
)
StepRecord = TypedDict(
    "StepRecord",
    {
        "number": int,
        "loss": float | None,
        "grad_norm": float | None,
        "time_s": float,
        "warmup": bool,
        "peak_bytes": int,
        "host_bytes": NotRequired[int],
        "disk_bytes": NotRequired[int],
    },
)
ProbeRecord = TypedDict(
    "ProbeRecord",
    {"step": int, "angle_degrees": float, "noise_to_signal": float, "clipped_share": float},
)
CollectiveRecord = TypedDict(
    "CollectiveRecord",
    {
        "purpose": Purpose,
        "kind": CollectiveKind,
        "size_bytes": int,
        "ranks": int,
        "stride": int,
        "calls": float,
    },
)
StageRecord = TypedDict(
    "StageRecord",
    {"stage": int, "memory_bytes": dict[str, int], "collectives": list[CollectiveRecord]},
)
TraceRecord = TypedDict("TraceRecord", {"stages": list[StageRecord]})
LaunchRecord = TypedDict(
    "LaunchRecord", {"command": str, "log": str, "null_figures": NotRequired[list[str]]}
)
OutcomeRecord = TypedDict(
    "OutcomeRecord",
    {
        "status": Status,
        "figures": FiguresRecord | None,
        "steps": list[StepRecord],
        "device_name": str | None,
        "message": str,
        "traceback": str,
        "probes": NotRequired[list[ProbeRecord]],
        "of_host": NotRequired[bool],
        "of_machine": NotRequired[bool],
        "trainer": NotRequired[Fidelity],
        "trace": NotRequired[TraceRecord | None],
        "needed_bytes": NotRequired[int | None],
        "needed_evidence": NotRequired[Evidence | None],
        "device_s": NotRequired[float | None],
        "launched": NotRequired[LaunchRecord | None],
        "rank_logs": NotRequired[str | None],
    },
)
GateRecord = TypedDict(
    "GateRecord",
    {
        "settings": GateSettings,
        "stand_in": Model | None,
        "tokens_per_step": int,
        "losses": list[float],
        "reference_losses": list[list[float]],
        "probes": list[ProbeRecord],
        "divergence": str,
    },
)
TrialRecord = TypedDict(
    "TrialRecord",
    {
        "number": int,
        "model": Model,
        "recipe": Recipe,
        "prediction": PredictionRecord,
        "outcome": OutcomeRecord,
        "started_at_s": float,
        "finished_at_s": float,
        "gate": NotRequired[GateRecord | None],
        "timeout_s": NotRequired[float | None],
    },
)
RepeatRecord = TypedDict(
    "RepeatRecord", {"number": int, "finalists": list[int], "outcome": OutcomeRecord}
)

ManifestRecord = TypedDict(
    "ManifestRecord",
    {
        "format": NotRequired[int],
        "id": str,
        "identity": dict[str, Any],
        "declined_axes": NotRequired[list[str] | None],
        "recipe_fields": NotRequired[list[str] | None],
        "conditions": NotRequired[dict[str, Any] | None],
        "files": NotRequired[dict[str, str]],
        "outputs": NotRequired[list[str]],
    },
)
