"""These records are the stored form of `study.db` and `sweep.json`.

Every key here is released, and must never be renamed with the field of the same name. To store
something new, add a `NotRequired` key, and give older records a default where it is read.

A model, a recipe and the gate's settings are stored whole. Their fields are config keys, which
never change, and a field that an older record lacks gets its default.
"""

from typing import Any, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from autotune.schema.gate import GateSettings
from autotune.schema.model import Model
from autotune.schema.outcome import Evidence, Fidelity, Status
from autotune.schema.readings import CollectiveKind, Purpose
from autotune.schema.recipe import Recipe


class PredictionRecord(TypedDict):
    """This is what was expected of a trial before it ran."""

    step_time_s: float
    tokens_per_s_per_device: float
    peak_bytes: int
    fit_probability: float


class FiguresRecord(TypedDict):
    """These are the speed and the memory use of a run that was timed."""

    step_time_s: float
    step_time_spread_s: float | None
    tokens_per_s_per_device: float
    mfu: float
    peak_bytes: int
    time_evidence: Evidence
    memory_evidence: Evidence
    host_bytes: NotRequired[int]
    disk_bytes: NotRequired[int]
    batch_share: NotRequired[float]


class ObservedRecord(TypedDict):
    """This is what the hook saw of a run of the user's own command."""

    tokens_per_step: float
    padded_tokens_per_step: float
    data_wait_share: float
    planned_steps: int | None
    memory_caveat: str
    loss_difference: float | None
    reweights_tokens: bool


class StepRecord(TypedDict):
    """This is one optimizer step of a run."""

    number: int
    loss: float | None
    grad_norm: float | None
    time_s: float
    warmup: bool
    peak_bytes: int
    host_bytes: NotRequired[int]
    disk_bytes: NotRequired[int]


class ProbeRecord(TypedDict):
    """This is one comparison of a lossy gradient with fp32's."""

    step: int
    angle_degrees: float
    noise_to_signal: float
    clipped_share: float


class CollectiveRecord(TypedDict):
    """This is one collective that a trace saw, with the number of its calls."""

    purpose: Purpose
    kind: CollectiveKind
    size_bytes: int
    ranks: int
    stride: int
    calls: float


class ReserveRecord(TypedDict):
    """This is what a GPU's allocator holds beyond a stage's live tensors."""

    most_bytes: int
    least_bytes: int


class StageRecord(TypedDict):
    """This is the traced memory and communication of one pipeline stage."""

    stage: int
    memory_bytes: dict[str, int]
    collectives: list[CollectiveRecord]
    reserve: NotRequired[ReserveRecord]


class TraceRecord(TypedDict):
    """This is the trace of a recipe."""

    stages: list[StageRecord]


class LaunchRecord(TypedDict):
    """This is how the user's own command was run."""

    command: str
    log: str
    null_figures: NotRequired[list[str]]


class OutcomeRecord(TypedDict):
    """This is how a trial or a repeat ended."""

    status: Status
    figures: FiguresRecord | None
    steps: list[StepRecord]
    device_name: str | None
    message: str
    traceback: str
    probes: NotRequired[list[ProbeRecord]]
    of_host: NotRequired[bool]
    of_machine: NotRequired[bool]
    trainer: NotRequired[Fidelity]
    trace: NotRequired[TraceRecord | None]
    needed_bytes: NotRequired[int | None]
    needed_evidence: NotRequired[Evidence | None]
    device_s: NotRequired[float | None]
    launched: NotRequired[LaunchRecord | None]
    rank_logs: NotRequired[str | None]
    observed: NotRequired[ObservedRecord]


class GateRecord(TypedDict):
    """This is what the quality gate found of a trial's lossy choices."""

    settings: GateSettings
    stand_in: Model | None
    tokens_per_step: int
    losses: list[float]
    reference_losses: list[list[float]]
    probes: list[ProbeRecord]
    divergence: str
    by_loss_alone: NotRequired[bool]


class TrialRecord(TypedDict):
    """This is a finished trial. It is a user attribute of its trial in Optuna."""

    number: int
    model: Model
    recipe: Recipe
    prediction: PredictionRecord
    outcome: OutcomeRecord
    started_at_s: float
    finished_at_s: float
    gate: NotRequired[GateRecord | None]
    timeout_s: NotRequired[float | None]


class RepeatRecord(TypedDict):
    """This is a confirmation run. It is a user attribute of the study."""

    number: int
    finalists: list[int]
    outcome: OutcomeRecord
    pools_all_rounds: NotRequired[bool]


class ManifestRecord(TypedDict):
    """This is the content of `sweep.json`."""

    format: NotRequired[int]
    id: str
    identity: dict[str, Any]
    declined_axes: NotRequired[list[str] | None]
    recipe_fields: NotRequired[list[str] | None]
    conditions: NotRequired[dict[str, Any] | None]
    files: NotRequired[dict[str, str]]
    outputs: NotRequired[list[str]]
