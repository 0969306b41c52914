"""Convert trials and repeats to their stored records, and back.

Every field is named here, so renaming one changes this module and never the stored format.
"""

from typing import Any

from pydantic import TypeAdapter

from autotune.schema.gate import GateResult
from autotune.schema.outcome import Figures, Launched, Outcome
from autotune.schema.prediction import Prediction
from autotune.schema.readings import Collective, Reserve, StageTrace, Trace
from autotune.schema.reports import Observed
from autotune.schema.result import Repeat
from autotune.schema.run import Probe, Step
from autotune.schema.trial import Trial
from autotune.storage.records.format import (
    CollectiveRecord,
    FiguresRecord,
    GateRecord,
    LaunchRecord,
    ObservedRecord,
    OutcomeRecord,
    PredictionRecord,
    ProbeRecord,
    RepeatRecord,
    StageRecord,
    StepRecord,
    TraceRecord,
    TrialRecord,
)

_TRIAL = TypeAdapter(TrialRecord)
_REPEAT = TypeAdapter(RepeatRecord)


def dump_trial(trial: Trial) -> Any:
    """Return the JSON document that stores a trial."""
    record: TrialRecord = {
        "number": trial.number,
        "model": trial.model,
        "recipe": trial.recipe,
        "prediction": _dump_prediction(trial.prediction),
        "outcome": _dump_outcome(trial.outcome),
        "started_at_s": trial.started_at_s,
        "finished_at_s": trial.finished_at_s,
        "gate": _dump_gate(trial.gate) if trial.gate else None,
        "timeout_s": trial.timeout_s,
    }
    return _TRIAL.dump_python(record, mode="json")


def load_trial(document: Any) -> Trial:
    """Return the trial that a document stores. Raise ValidationError if it is not a trial's."""
    record = _TRIAL.validate_python(document)
    gate = record.get("gate")
    return Trial(
        number=record["number"],
        model=record["model"],
        recipe=record["recipe"],
        prediction=_load_prediction(record["prediction"]),
        outcome=_load_outcome(record["outcome"]),
        started_at_s=record["started_at_s"],
        finished_at_s=record["finished_at_s"],
        gate=_load_gate(gate) if gate else None,
        timeout_s=record.get("timeout_s"),
    )


def dump_repeat(repeat: Repeat) -> Any:
    """Return the JSON document that stores a confirmation run."""
    record: RepeatRecord = {
        "number": repeat.number,
        "finalists": list(repeat.finalists),
        "outcome": _dump_outcome(repeat.outcome),
    }
    if repeat.pools_all_rounds:
        record["pools_all_rounds"] = True
    return _REPEAT.dump_python(record, mode="json")


def load_repeat(document: Any) -> Repeat:
    """Return the repeat that a document stores. Raise ValidationError if it is not a repeat's."""
    record = _REPEAT.validate_python(document)
    return Repeat(
        number=record["number"],
        finalists=tuple(record["finalists"]),
        outcome=_load_outcome(record["outcome"]),
        pools_all_rounds=record.get("pools_all_rounds", False),
    )


def _dump_prediction(prediction: Prediction) -> PredictionRecord:
    return {
        "step_time_s": prediction.step_time_s,
        "tokens_per_s_per_device": prediction.tokens_per_s_per_device,
        "peak_bytes": prediction.peak_bytes,
        "fit_probability": prediction.fit_probability,
    }


def _load_prediction(record: PredictionRecord) -> Prediction:
    return Prediction(
        step_time_s=record["step_time_s"],
        tokens_per_s_per_device=record["tokens_per_s_per_device"],
        peak_bytes=record["peak_bytes"],
        fit_probability=record["fit_probability"],
    )


def _dump_outcome(outcome: Outcome) -> OutcomeRecord:
    record: OutcomeRecord = {
        "status": outcome.status,
        "figures": _dump_figures(outcome.figures) if outcome.figures else None,
        "steps": [_dump_step(step) for step in outcome.steps],
        "device_name": outcome.device_name,
        "message": outcome.message,
        "traceback": outcome.traceback,
        "probes": [_dump_probe(probe) for probe in outcome.probes],
        "of_host": outcome.of_host,
        "of_machine": outcome.of_machine,
        "trainer": outcome.trainer,
        "trace": _dump_trace(outcome.trace) if outcome.trace else None,
        "needed_bytes": outcome.needed_bytes,
        "needed_evidence": outcome.needed_evidence,
        "device_s": outcome.device_s,
        "launched": _dump_launch(outcome.launched) if outcome.launched else None,
        "rank_logs": outcome.rank_logs,
    }
    if outcome.observed:
        record["observed"] = _dump_observed(outcome.observed)
    return record


def _load_outcome(record: OutcomeRecord) -> Outcome:
    figures = record["figures"]
    trace = record.get("trace")
    launch = record.get("launched")
    observed = record.get("observed")
    return Outcome(
        status=record["status"],
        figures=_load_figures(figures) if figures else None,
        steps=tuple(_load_step(step) for step in record["steps"]),
        device_name=record["device_name"],
        message=record["message"],
        traceback=record["traceback"],
        probes=tuple(_load_probe(probe) for probe in record.get("probes", [])),
        of_host=record.get("of_host", False),
        of_machine=record.get("of_machine", False),
        trainer=record.get("trainer", "full"),
        trace=_load_trace(trace) if trace else None,
        needed_bytes=record.get("needed_bytes"),
        needed_evidence=record.get("needed_evidence"),
        device_s=record.get("device_s"),
        launched=_load_launch(launch) if launch else None,
        rank_logs=record.get("rank_logs"),
        observed=_load_observed(observed) if observed else None,
    )


def _dump_observed(observed: Observed) -> ObservedRecord:
    return {
        "tokens_per_step": observed.tokens_per_step,
        "padded_tokens_per_step": observed.padded_tokens_per_step,
        "data_wait_share": observed.data_wait_share,
        "planned_steps": observed.planned_steps,
        "memory_caveat": observed.memory_caveat,
        "loss_difference": observed.loss_difference,
        "reweights_tokens": observed.reweights_tokens,
    }


def _load_observed(record: ObservedRecord) -> Observed:
    return Observed(
        tokens_per_step=record["tokens_per_step"],
        padded_tokens_per_step=record["padded_tokens_per_step"],
        data_wait_share=record["data_wait_share"],
        planned_steps=record["planned_steps"],
        memory_caveat=record["memory_caveat"],
        loss_difference=record["loss_difference"],
        reweights_tokens=record["reweights_tokens"],
    )


def _dump_figures(figures: Figures) -> FiguresRecord:
    record: FiguresRecord = {
        "step_time_s": figures.step_time_s,
        "step_time_spread_s": figures.step_time_spread_s,
        "tokens_per_s_per_device": figures.tokens_per_s_per_device,
        "mfu": figures.mfu,
        "peak_bytes": figures.peak_bytes,
        "time_evidence": figures.time_evidence,
        "memory_evidence": figures.memory_evidence,
        "host_bytes": figures.host_bytes,
        "disk_bytes": figures.disk_bytes,
    }
    if figures.batch_share != 1:
        record["batch_share"] = figures.batch_share
    return record


def _load_figures(record: FiguresRecord) -> Figures:
    return Figures(
        step_time_s=record["step_time_s"],
        step_time_spread_s=record["step_time_spread_s"],
        tokens_per_s_per_device=record["tokens_per_s_per_device"],
        mfu=record["mfu"],
        peak_bytes=record["peak_bytes"],
        time_evidence=record["time_evidence"],
        memory_evidence=record["memory_evidence"],
        host_bytes=record.get("host_bytes", 0),
        disk_bytes=record.get("disk_bytes", 0),
        batch_share=record.get("batch_share", 1.0),
    )


def _dump_step(step: Step) -> StepRecord:
    return {
        "number": step.number,
        "loss": step.loss,
        "grad_norm": step.grad_norm,
        "time_s": step.time_s,
        "warmup": step.warmup,
        "peak_bytes": step.peak_bytes,
        "host_bytes": step.host_bytes,
        "disk_bytes": step.disk_bytes,
    }


def _load_step(record: StepRecord) -> Step:
    return Step(
        number=record["number"],
        loss=record["loss"],
        grad_norm=record["grad_norm"],
        time_s=record["time_s"],
        warmup=record["warmup"],
        peak_bytes=record["peak_bytes"],
        host_bytes=record.get("host_bytes", 0),
        disk_bytes=record.get("disk_bytes", 0),
    )


def _dump_trace(trace: Trace) -> TraceRecord:
    return {"stages": [_dump_stage(stage) for stage in trace.stages]}


def _load_trace(record: TraceRecord) -> Trace:
    return Trace(stages=tuple(_load_stage(stage) for stage in record["stages"]))


def _dump_stage(stage: StageTrace) -> StageRecord:
    record: StageRecord = {
        "stage": stage.stage,
        "memory_bytes": stage.memory_bytes,
        "collectives": [_dump_collective(collective) for collective in stage.collectives],
    }
    if reserve := stage.reserve:
        record["reserve"] = {"most_bytes": reserve.most_bytes, "least_bytes": reserve.least_bytes}
    return record


def _load_stage(record: StageRecord) -> StageTrace:
    return StageTrace(
        stage=record["stage"],
        memory_bytes=record["memory_bytes"],
        reserve=Reserve(**record["reserve"]) if "reserve" in record else None,
        collectives=tuple(_load_collective(collective) for collective in record["collectives"]),
    )


def _dump_collective(collective: Collective) -> CollectiveRecord:
    return {
        "purpose": collective.purpose,
        "kind": collective.kind,
        "size_bytes": collective.size_bytes,
        "ranks": collective.ranks,
        "stride": collective.stride,
        "calls": collective.calls,
    }


def _load_collective(record: CollectiveRecord) -> Collective:
    return Collective(
        purpose=record["purpose"],
        kind=record["kind"],
        size_bytes=record["size_bytes"],
        ranks=record["ranks"],
        stride=record["stride"],
        calls=record["calls"],
    )


def _dump_launch(launch: Launched) -> LaunchRecord:
    return {"command": launch.command, "log": launch.log, "null_figures": list(launch.null_figures)}


def _load_launch(record: LaunchRecord) -> Launched:
    return Launched(
        command=record["command"],
        log=record["log"],
        null_figures=tuple(record.get("null_figures", [])),
    )


def _dump_gate(gate: GateResult) -> GateRecord:
    record: GateRecord = {
        "settings": gate.settings,
        "stand_in": gate.stand_in,
        "tokens_per_step": gate.tokens_per_step,
        "losses": list(gate.losses),
        "reference_losses": [list(curve) for curve in gate.reference_losses],
        "probes": [_dump_probe(probe) for probe in gate.probes],
        "divergence": gate.divergence,
    }
    if gate.by_loss_alone:
        record["by_loss_alone"] = True
    return record


def _load_gate(record: GateRecord) -> GateResult:
    return GateResult(
        settings=record["settings"],
        stand_in=record["stand_in"],
        tokens_per_step=record["tokens_per_step"],
        losses=tuple(record["losses"]),
        reference_losses=tuple(tuple(curve) for curve in record["reference_losses"]),
        probes=tuple(_load_probe(probe) for probe in record["probes"]),
        divergence=record["divergence"],
        by_loss_alone=record.get("by_loss_alone", False),
    )


def _dump_probe(probe: Probe) -> ProbeRecord:
    return {
        "step": probe.step,
        "angle_degrees": probe.angle_degrees,
        "noise_to_signal": probe.noise_to_signal,
        "clipped_share": probe.clipped_share,
    }


def _load_probe(record: ProbeRecord) -> Probe:
    return Probe(
        step=record["step"],
        angle_degrees=record["angle_degrees"],
        noise_to_signal=record["noise_to_signal"],
        clipped_share=record["clipped_share"],
    )
