"""A memory probe settles whether a borderline recipe fits, where that is cheaper than its trial.

A probe is a trace, or else a run on the devices whose steps have only a few micro-batches.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from autotune.priors.predict import predict
from autotune.priors.uncertainty import SAFE
from autotune.rules.proxies import PROXY_MICRO_BATCHES, untraceable
from autotune.schema.outcome import Fidelity, Outcome
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.run import Run
from autotune.schema.trial import Trial
from autotune.search.candidates import Candidate
from autotune.search.cost import TrialCost
from autotune.tuning.trial_cost import measured_proxy_s

# A stage's trace is assumed to take this long until one has been timed. The devices wait for it.
TRACE_S = 6
MOST_TRACED_STAGES = 3  # the first, the last, and one for all those between them
# The second step meets the optimizer's state, and a GPU's cache has mostly settled by the third.
PROBE_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class MemoryProbe:
    """This is one way to settle a recipe's memory."""

    fidelity: Fidelity
    """It is `trace`, or `full` for a short run on all the devices."""
    run: Run
    expected_s: float


def worthwhile_probe(
    request: Request,
    candidate: Candidate,
    *,
    chance_of_headroom: float,
    cost: TrialCost,
    fidelities: Collection[Fidelity],
    earlier: Sequence[Trial],
) -> MemoryProbe | None:
    """Return the probe to run before the candidate's trial, or None to run the trial outright.

    `fidelities` are the kinds of probe that the runner has, and `earlier` the probes so far.
    """
    if chance_of_headroom >= SAFE or not _may_probe(request, candidate, earlier):
        return None
    # A kind of probe that has failed once is likely to fail again, and is given up.
    usable = set(fidelities) - {
        probe.outcome.trainer for probe in earlier if not probe.outcome.settles_memory
    }
    probes = []
    if "trace" in usable:
        probes.append(_trace(request, candidate, earlier))
    if "full" in usable:
        probes.append(_short_run(request, candidate, cost))

    # A recipe that fits needs its trial either way. So a probe saves only a trial that is in vain.
    speed = candidate.prediction.tokens_per_s_per_device
    saved_s = (1 - chance_of_headroom) * cost.oom_s(speed)
    paying = [probe for probe in probes if probe and probe.expected_s < saved_s]
    return min(paying, key=lambda probe: probe.expected_s, default=None)


def memory_alone(outcome: Outcome, candidate: Candidate) -> Outcome:
    """Return a probe's outcome with the predicted time, since its steps are not the job's."""
    figures, problem, prediction = outcome.figures, candidate.problem, candidate.prediction
    if figures:
        speedup = prediction.tokens_per_s_per_device / figures.tokens_per_s_per_device
        figures = replace(
            figures,
            step_time_s=problem.step_time_s(prediction.tokens_per_s_per_device),
            step_time_spread_s=None,
            tokens_per_s_per_device=prediction.tokens_per_s_per_device,
            mfu=figures.mfu * speedup,
            time_evidence="predicted",
            batch_share=1.0,
        )
    return replace(outcome, figures=figures, steps=(), observed=None)


def _may_probe(request: Request, candidate: Candidate, earlier: Sequence[Trial]) -> bool:
    search = request.search
    # Any other sampler, a test and a list of cases ask for their very trials.
    if search.sampler != "belief" or search.must_pass or request.cases:
        return False
    subject = candidate.problem.model, candidate.recipe
    is_probed = any((probe.model, probe.recipe) == subject for probe in earlier)
    return not is_probed and len(earlier) < search.trials


def _trace(request: Request, candidate: Candidate, earlier: Sequence[Trial]) -> MemoryProbe | None:
    run = request.run(candidate.recipe, candidate.problem.model)
    if untraceable(run.problem, run.recipe):
        return None
    assumed_s = TRACE_S * min(run.recipe.pp, MOST_TRACED_STAGES)
    return MemoryProbe(fidelity="trace", run=run, expected_s=measured_proxy_s(earlier) or assumed_s)


def _short_run(request: Request, candidate: Candidate, cost: TrialCost) -> MemoryProbe | None:
    problem, recipe = candidate.problem, candidate.recipe
    # A pipeline's buffers and GRPO's generation grow with the micro-batches of a step.
    if recipe.pp > 1 or problem.workload.generation:
        return None
    short = _with_few_micro_batches(problem, recipe)
    share_of_a_step = _prior_step_s(short, recipe) / _prior_step_s(problem, recipe)
    steps_s = PROBE_STEPS * share_of_a_step * candidate.prediction.step_time_s
    run = request.run(recipe, problem.model)
    run = replace(
        run,
        problem=replace(run.problem, job=short.job),
        steps=PROBE_STEPS,
        warmup_steps=PROBE_STEPS - 1,
    )
    return MemoryProbe(fidelity="full", run=run, expected_s=cost.startup_s + steps_s)


def _with_few_micro_batches(problem: Problem, recipe: Recipe) -> Problem:
    """Return the problem with the smallest global batch that reaches the recipe's peak."""
    micro_batches = min(PROXY_MICRO_BATCHES, problem.accumulation_steps(recipe))
    global_batch = micro_batches * recipe.micro_batch * problem.dp(recipe)
    return replace(problem, job=replace(problem.job, global_batch=global_batch))


def _prior_step_s(problem: Problem, recipe: Recipe) -> float:
    return predict(problem, [recipe])[recipe].step_time_s
