"""Turn the reports of a hooked run into its outcome."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from autotune.priors.rates import achieved_rates
from autotune.schema.outcome import Figures, Outcome, spread_of
from autotune.schema.reports import EndReport, Observed, Setup, StepReport
from autotune.schema.run import Failure, Run, Step
from autotune.schema.units import counted, format_bytes
from autotune.tuning.runners.hook.checks import Expectation
from autotune.tuning.runners.hook.reports import RunReports
from autotune.tuning.runners.hook.step_times import times_at_mean_batch_s

SHORT_BATCH_SHARE = 0.75
"""A step with fewer examples than this share of the usual is the end of an epoch, and not timed."""


def steps_of(run: Run, reports: Sequence[StepReport]) -> list[Step]:
    """Return the reported steps as the sweep stores them."""
    return [
        Step(
            number=number,
            loss=report.loss if report.loss is not None and math.isfinite(report.loss) else None,
            grad_norm=None,
            time_s=report.time_s,
            warmup=number <= run.warmup_steps,
            peak_bytes=report.peak_bytes,
        )
        for number, report in enumerate(reports, start=1)
    ]


def timed_steps(run: Run, reports: Sequence[StepReport]) -> list[StepReport]:
    """Return the steps after the warm-up that had a whole batch."""
    later = reports[run.warmup_steps :]
    usual = statistics.median_high(step.examples for step in later) if later else 0
    return [step for step in later if step.examples >= SHORT_BATCH_SHARE * usual]


def outcome_of(
    run: Run, reports: RunReports, expected: Expectation, failure: Failure | None
) -> Outcome:
    """Return the run's outcome. `failure` is why its command stopped short, if it did."""
    problem, steps, setup, end = expected.problem, reports.steps, reports.setup, reports.end
    outcome = Outcome(
        status="ok", steps=tuple(steps_of(run, steps)), device_name=problem.cluster.device
    )
    if failure:
        return replace(
            outcome,
            status=failure.status,
            message=failure.message,
            traceback=failure.traceback,
            of_host=failure.of_host,
            of_machine=failure.of_machine,
        )
    assert setup is not None and end is not None, "a run that did not fail has ended"
    timed = timed_steps(run, steps)
    if not timed:
        message = f"Its training ended after {counted(len(steps), 'step')}, before one was timed."
        return replace(outcome, status="failed", message=message)
    if len(timed) < setup.steps_per_cycle:
        cycle = setup.steps_per_cycle
        message = (
            f"It generates once in {cycle} steps, so it needs "
            f"trainer.steps={run.warmup_steps + cycle} or more to be timed."
        )
        return replace(outcome, status="failed", message=message)
    if not math.isfinite(steps[-1].loss or 0):
        return replace(outcome, status="rejected", message="The loss is not finite.")

    figures, observed = _figures(expected, steps, timed, end, setup)
    limit_bytes = problem.cluster.memory_bytes
    if figures.peak_bytes > limit_bytes:
        message = (
            f"It needed {format_bytes(figures.peak_bytes)} on "
            f"{end.memory_caveat or 'the worst batch'}, "
            f"and cluster.memory is {format_bytes(limit_bytes)}."
        )
        return replace(
            outcome,
            status="oom",
            message=message,
            needed_bytes=figures.peak_bytes,
            needed_evidence="measured",
        )
    if message := expected.disagreement(setup, steps):
        return replace(outcome, status="rejected", message=message, observed=observed)
    return replace(outcome, figures=figures, observed=observed)


def data_wait_share(timed: Sequence[StepReport]) -> float:
    """Return the share of the steps' time that was spent waiting for data."""
    return sum(step.wait_s for step in timed) / sum(step.time_s for step in timed)


def _figures(
    expected: Expectation,
    steps: Sequence[StepReport],
    timed: Sequence[StepReport],
    end: EndReport,
    setup: Setup,
) -> tuple[Figures, Observed]:
    problem = expected.problem
    tokens = statistics.fmean(step.tokens for step in timed)
    padded = statistics.fmean(step.padded for step in timed)
    times_s = times_at_mean_batch_s(timed, setup.steps_per_cycle)
    step_time_s = statistics.median(times_s)
    batch_share = tokens / problem.job.tokens_per_step or 1
    speed = problem.tokens_per_s_per_device(step_time_s) * batch_share
    peak_flops_per_s = achieved_rates(problem.cluster).peak_flops_per_s(expected.recipe.precision)
    figures = Figures(
        step_time_s=step_time_s,
        step_time_spread_s=spread_of(times_s),
        tokens_per_s_per_device=speed,
        mfu=speed * problem.flops_per_token / peak_flops_per_s,
        peak_bytes=max(end.peak_bytes, *(step.peak_bytes for step in steps)),
        batch_share=batch_share,
    )
    observed = Observed(
        tokens_per_step=tokens,
        padded_tokens_per_step=padded,
        data_wait_share=data_wait_share(timed),
        planned_steps=setup.planned_steps,
        memory_caveat=end.memory_caveat,
        loss_difference=expected.loss_difference(steps),
        reweights_tokens=expected.reweights_tokens(steps),
    )
    return figures, observed
