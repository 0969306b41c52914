"""The quality gate: before a lossy choice gets a trial, it trains beside fp32 on one device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from autotune.inputs.config.models import build_model
from autotune.inputs.config.reduced import reduced
from autotune.priors.predict import predict
from autotune.rules.recipes import FEWEST_ROUNDED_TOKENS
from autotune.schema.gate import (
    Curve,
    GateResult,
    GateSettings,
    choice_label,
    choice_of,
    needs_the_gate,
    reference_of,
)
from autotune.schema.model import Model
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome, Prediction, Trial
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST, Recipe
from autotune.schema.request import Request
from autotune.schema.run import Run
from autotune.tuning.preflight import DEADLINE_PER_PREDICTED_S

if TYPE_CHECKING:
    from autotune.tuning.runners.ray.pool import Pool

FEWEST_TOKENS, MOST_TOKENS_ON_A_GPU = 512, 4096  # of a step
CHARACTERS_PER_TOKEN = 5
RUN_ON_A_CPU_S, RUN_ON_A_GPU_S = 30, 120
FEWEST_SEQUENCES = 4
WIDENINGS = (8, 4, 2, 1)  # of the reduced model
MEMORY_IN_PEAKS = 2  # a probe holds an fp32 twin beside the run
DEADLINE_BASE_S = 600  # enough to compile an 8-bit optimizer's step


class Gate:
    def __init__(self, request: Request, trials: Sequence[Trial], observer: Observer) -> None:
        self._request, self._observer = request, observer
        self._results = {
            (each.model, choice_of(each.recipe)): each.gate for each in trials if each.gate
        }
        self._outcomes: dict[Run, Outcome] = {}  # so that all choices share the reference
        self._unbilled_device_s = 0.0

    def result_for(self, model: Model, recipe: Recipe) -> GateResult | None:
        return self._results.get((model, choice_of(recipe)))

    def is_due(self, model: Model, recipe: Recipe) -> bool:
        can_run = self._request.gate.steps and self._request.trainer.kind not in (
            "trace",
            "command",
        )
        return bool(can_run) and needs_the_gate(recipe) and self.result_for(model, recipe) is None

    def bill(self, outcome: Outcome) -> Outcome:
        """With the device-seconds that the gate has taken since it last billed one."""
        device_s, self._unbilled_device_s = self._unbilled_device_s, 0
        return replace(outcome, device_s=(outcome.device_s or 0) + device_s)

    def expected_s(self, model: Model, recipe: Recipe) -> float:
        runs = [run for run in gate_runs(self._request, model, recipe) if run not in self._outcomes]
        return sum(map(_predicted_s, runs)) / min(
            max(1, len(runs)), self._request.problem.cluster.devices
        )

    def run(
        self, model: Model, recipe: Recipe, pool: "Pool", most_s: float = math.inf
    ) -> Outcome | None:
        """Returns what a trial would end as, if the gate itself could not be run."""
        settings, label = self._request.gate, choice_label(recipe)
        runs = gate_runs(self._request, model, recipe)
        subject = runs[0].problem.model
        if due := [run for run in runs if run not in self._outcomes]:
            self._observer.status(
                f"Quality gate: {label} against fp32, for {settings.steps} steps of {subject.name}."
            )
            timeout_s = min(
                most_s, DEADLINE_BASE_S + DEADLINE_PER_PREDICTED_S * sum(map(_predicted_s, due))
            )
            self._outcomes |= zip(
                due, pool.side_by_side(due, settings.entry, timeout_s), strict=True
            )
            self._unbilled_device_s += sum(self._outcomes[run].device_s or 0 for run in due)
        lossy, *references = (self._outcomes[run] for run in runs)
        broken = [each for each in references if each.status != "ok"] + [lossy] * (
            lossy.status not in ("ok", "rejected")
        )
        if broken:
            self._outcomes = {
                run: outcome for run, outcome in self._outcomes.items() if outcome.status == "ok"
            }
            return _failure(
                broken[0],
                f"The quality gate could not judge {label}",
                of_reference=broken[0] is not lossy,
            )
        self._results[model, choice_of(recipe)] = result = GateResult(
            settings=settings,
            stand_in=None if subject == model else subject,
            tokens_per_step=runs[0].problem.job.tokens_per_step,
            losses=_curve(lossy),
            reference_losses=tuple(map(_curve, references)),
            probes=lossy.probes,
            divergence=lossy.message,
        )
        self._observer.status(
            f"Quality gate: {label} {'passed' if result.verdict == 'passed' else 'is rejected'}."
        )
        return None


def _failure(outcome: Outcome, start: str, *, of_reference: bool) -> Outcome:
    who = "the fp32 reference" if of_reference else "its own run"
    if outcome.status == "timeout":
        return Outcome(
            status="timeout",
            message=f"{start}: {who} took too long. Lower gate.steps or gate.run_time_s.",
        )
    message = f"{start}: {who} ended as {outcome.status}. {outcome.message}"
    return Outcome(status="failed", message=message, traceback=outcome.traceback)


def gate_runs(request: Request, model: Model, recipe: Recipe) -> list[Run]:
    """The lossy choice's run, and then the reference's from each seed."""
    settings = replace(request.gate, tokens=request.gate.tokens or _usual_tokens(request))
    problem = _subject(replace(request.problem, model=model), settings, recipe.token_rounding)
    job = problem.job
    # Rounded down, so that a stand-in is never let off more lightly than the model.
    choice = replace(
        choice_of(recipe),
        bf16_last_layers=recipe.bf16_last_layers * problem.model.layers // model.layers,
    )

    def run(of: Recipe, seed: int) -> Run:
        seeded = replace(problem, job=replace(job, seed=seed % 2**32))
        whole = replace(of, micro_batch=job.global_batch)
        return Run(
            problem=seeded, recipe=whole, steps=settings.steps, warmup_steps=2, text=request.text
        )

    return [
        run(choice, job.seed),
        *(run(reference_of(recipe), job.seed + index) for index in range(settings.seeds)),
    ]


def _usual_tokens(request: Request) -> int:
    """A GPU takes more if the text lasts for them. Read many times over, it would be learned by heart."""
    most = FEWEST_TOKENS if request.problem.cluster.platform == "cpu" else MOST_TOKENS_ON_A_GPU
    in_one_pass = len(request.text) // (CHARACTERS_PER_TOKEN * request.gate.steps)
    return min(most, max(1, in_one_pass // FEWEST_TOKENS) * FEWEST_TOKENS)


@lru_cache(maxsize=16)
def _subject(problem: Problem, settings: GateSettings, rounds_tokens: bool) -> Problem:
    """The model itself if one device can train it in time, or else the widest reduced one that it can."""
    run_time_s = settings.run_time_s or (
        RUN_ON_A_CPU_S if problem.cluster.platform == "cpu" else RUN_ON_A_GPU_S
    )
    for model in _largest_first(problem.model):
        alone = _on_one_device(replace(problem, model=model), settings, rounds_tokens)
        prediction = _prediction(alone, replace(SIMPLEST, micro_batch=alone.job.global_batch))
        fits = MEMORY_IN_PEAKS * prediction.peak_bytes <= problem.cluster.memory_bytes
        if fits and settings.steps * prediction.step_time_s <= run_time_s:
            break
    return alone


def _largest_first(model: Model) -> Iterator[Model]:
    yield model
    for widening in WIDENINGS:
        if (smaller := build_model(reduced(asdict(model), widening))).parameters < model.parameters:
            yield smaller


def _on_one_device(problem: Problem, settings: GateSettings, rounds_tokens: bool) -> Problem:
    model, cluster = problem.model, problem.cluster
    # From random weights an adapter would learn too little to judge by.
    job = replace(problem.job, adapter="none", lora_targets=(), lengths=None, packing=False)
    tokens = settings.tokens or FEWEST_TOKENS
    if rounds_tokens:
        tokens = max(tokens, -(-FEWEST_ROUNDED_TOKENS * model.experts // model.experts_per_token))
    seq_len = min(job.seq_len, max(1, tokens // FEWEST_SEQUENCES))
    return replace(
        problem,
        # The router is left to itself, since noise that misleads it is a part of a format's cost.
        job=replace(
            job, seq_len=seq_len, global_batch=-(-tokens // seq_len), expert_imbalance=None
        ),
        cluster=cluster.one_device,
    )


def _prediction(problem: Problem, recipe: Recipe) -> Prediction:
    return predict(problem, [recipe])[recipe]


def _predicted_s(run: Run) -> float:
    return run.steps * _prediction(run.problem, run.recipe).step_time_s


def _curve(outcome: Outcome) -> Curve:
    return tuple(step.loss for step in outcome.steps if step.loss is not None)
