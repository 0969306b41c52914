"""Say what a sweep's figures rest on: the winner's trace, its projection, and the device time."""

from collections import Counter
from collections.abc import Iterator

from autotune.display.text.lines import Line
from autotune.schema.readings import WORKSPACES, StageTrace
from autotune.schema.request import Request
from autotune.schema.result import SweepResult
from autotune.schema.trial import Trial, figures_of
from autotune.schema.units import counted, format_bytes, rounded

# A part that is a smaller share of the total is not named.
SMALLEST_SHARE = 0.001
FIDELITY_NAMES = {"trace": "traces", "slice": "traces and slices", "full": "full trials"}
PROBE_FINDINGS = {"ok": "fitted", "oom": "did not fit"}


def evidence_of(request: Request, trial: Trial) -> str:
    """Return where a trial's figures come from, such as "measured on CPU"."""
    figures = figures_of(trial)
    of_time: str = figures.time_evidence
    if figures.time_evidence == "projected":
        of_time += f" from {_projection_source(request, trial)}"
    if figures.time_evidence != "predicted":
        of_time += f" on {trial.outcome.device_name}"
    if trial.outcome.is_full and figures.time_evidence == figures.memory_evidence:
        return of_time
    return f"time {of_time}, memory {figures.memory_evidence}"


def _projection_source(request: Request, trial: Trial) -> str:
    if trial.outcome.is_full:
        return "the built-in trainer"
    return "a slice of the built-in trainer" if request.stand_in else "a slice"


def evidence_lines(result: SweepResult) -> Iterator[Line]:
    """Yield what the winner's trace or slice showed, and the device time that the sweep took."""
    if result.best and not result.request.search.must_pass:
        proxy = result.proxy_of(result.best)
        if proxy:
            yield from _proxy_lines(proxy, result.best)
    if result.probes:
        yield "Probed", _describe_probes(result)
    yield from _device_time_lines(result)


def _proxy_lines(proxy: Trial, best: Trial) -> Iterator[Line]:
    outcome = proxy.outcome
    if outcome.trace:
        stage = outcome.trace.fullest
        yield "Traced", _traced_memory(proxy, stage)
        if stage.collectives:
            yield "", _traced_collectives(stage)
    if outcome.message:
        yield "Caution", outcome.message
    if proxy.number != best.number and outcome.figures:
        screened, final = outcome.figures, figures_of(best)
        step_error = screened.step_time_s / final.step_time_s - 1
        peak_error = screened.peak_bytes / final.peak_bytes - 1
        text = (
            f"in trial {proxy.number} its {screened.time_evidence} step was {step_error:+.1%} off, "
            f"and its {screened.memory_evidence} peak {peak_error:+.1%}"
        )
        yield "Screened", text


def _traced_memory(trial: Trial, stage: StageTrace) -> str:
    sizes_bytes = Counter(stage.memory_bytes)
    if WORKSPACES in sizes_bytes:
        sizes_bytes[f"{WORKSPACES} (predicted)"] = sizes_bytes.pop(WORKSPACES)
    figures = trial.outcome.figures
    if figures and figures.peak_bytes > stage.peak_bytes:
        sizes_bytes["the allocator's reserve (predicted)"] = figures.peak_bytes - stage.peak_bytes
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in _largest(sizes_bytes))
    return f"on stage {stage.stage}, {parts}" if trial.recipe.pp > 1 else parts


def _traced_collectives(stage: StageTrace) -> str:
    calls = Counter[str]()
    sent_bytes = Counter[str]()
    for collective in stage.collectives:
        name = f"{collective.purpose} {collective.kind}"
        calls[name] += round(collective.calls)
        sent_bytes[name] += round(collective.calls * collective.size_bytes)
    parts = ", ".join(
        f"{calls[name]:,} {name} of {format_bytes(size)} in all"
        for name, size in _largest(sent_bytes)
    )
    return f"each step, {parts}"


def _largest(sizes_bytes: Counter[str]) -> list[tuple[str, int]]:
    smallest_bytes = SMALLEST_SHARE * sizes_bytes.total()
    return [(name, size) for name, size in sizes_bytes.most_common() if size >= smallest_bytes]


def _describe_probes(result: SweepResult) -> str:
    """Return what the probes found, such as "the memory of 2 recipes (traced): 1 did not fit"."""
    recipes = {(probe.model, probe.recipe): probe.outcome for probe in result.probes}
    findings = Counter(PROBE_FINDINGS.get(run.status, "not settled") for run in recipes.values())
    ways = dict.fromkeys("run briefly" if run.is_full else "traced" for run in recipes.values())
    counts = ", ".join(f"{count} {finding}" for finding, count in findings.items())
    return f"the memory of {counted(len(recipes), 'recipe')} ({' or '.join(ways)}): {counts}"


def _device_time_lines(result: SweepResult) -> Iterator[Line]:
    spent_s = {fidelity: time_s for fidelity, time_s in result.device_s.items() if time_s}
    if spent_s:
        text = f"{rounded(sum(spent_s.values()))} device-seconds"
        if len(spent_s) > 1:
            text += ": " + ", ".join(
                f"{rounded(time_s)} in {FIDELITY_NAMES[fidelity]}"
                for fidelity, time_s in spent_s.items()
            )
        yield "Spent", _with_gpu_hours(text, result)
    elif result.lost_device_s:
        yield "Spent", _with_gpu_hours("no device-seconds in trials", result)
    elif not result.request.trainer.capabilities.times_steps:
        yield "Spent", "no device-seconds"


def _with_gpu_hours(text: str, result: SweepResult) -> str:
    budget = result.request.search.gpu_hours
    if result.problem.cluster.platform == "cpu" and not budget:
        return text
    total = f"{rounded(result.gpu_hours)} GPU-hours"
    if budget:
        total += f" of search.gpu_hours={budget:g}"
    if result.lost_device_s:
        total += f", {rounded(result.lost_device_s / 3600)} of them in runs that were cut off"
    return f"{text}; in all, {total}"
