"""Why the winner wins: where its time is saved, and what each of its choices is worth."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from autotune.frameworks.legality import adjusted
from autotune.priors.account import account_of
from autotune.priors.predict import predict
from autotune.schema.errors import BadInput
from autotune.schema.outcome import Status
from autotune.schema.recipe import RECIPE_FIELDS, Choice, as_typed
from autotune.schema.result import SweepResult, figures_of
from autotune.schema.trial import Trial
from autotune.schema.units import format_seconds

TIME_NAMES = {
    "matmul": "matmuls",
    "memory_bound": "memory-bound kernels",
    "launch": "kernel launches",
    "tp": "tensor-parallel communication",
    "cp": "context-parallel communication",
    "ep": "expert-parallel communication",
    "pp": "pipeline communication",
    "bubble": "the pipeline bubble",
    "dp": "data-parallel communication",
    "optimizer": "the optimizer",
}
WORTH_NAMING = 0.01  # of the baseline's step
MOST_NAMED = 3


def why_it_wins(result: SweepResult) -> str | None:
    """A trial times only the whole step, so the parts are the prior's."""
    best, baseline = result.best, result.baseline
    if best is None or baseline is None or (result.speedup or 1) <= 1:
        return None
    before_s, after_s = (
        account_of(result.problem_of(each), each.recipe).time_s for each in (baseline, best)
    )
    expected, smallest_s = (
        sum(before_s.values()) / sum(after_s.values()),
        WORTH_NAMING * sum(before_s.values()),
    )
    unpriced = "; your switches are not estimated" * (best.recipe.extra != baseline.recipe.extra)

    def largest(sign: int) -> str:
        changes_s = sorted(
            ((sign * (after_s[name] - before_s[name]), name) for name in before_s), reverse=True
        )
        named = (each for each in changes_s[:MOST_NAMED] if each[0] >= smallest_s)
        return ", ".join(
            f"{format_seconds(time_s)} on {TIME_NAMES.get(name, name)}" for time_s, name in named
        )

    saved, added = largest(-1), largest(1)
    if expected <= 1 or not saved:
        return f"the prior does not explain it: it expected {expected:.2f}x{unpriced}"
    spent = f"; it adds {added}" * bool(added)
    return f"by the prior, each step saves {saved}{spent}. That predicts {expected:.2f}x{unpriced}"


@dataclass(frozen=True, kw_only=True)
class Effect:
    """Of changing one of the winner's choices, and only what that forces. Gains are shares of the winner's figures."""

    setting: str
    value: str
    other: str
    speed_gain: float
    peak_gain: float
    evidence: str
    trial: int | None  # that ran it
    fastest_with_it: (
        tuple[int, float] | None
    )  # a trial that may differ in other ways too, and its gain in speed
    failure: Status | None = None  # of that trial, which overrules the gains


def effects(result: SweepResult) -> list[Effect]:
    """For each value that any trial had. The costliest change comes first."""
    best = next(
        (trial for trial in result.ranked if result.best and trial.number == result.best.number),
        None,
    )
    if best is None:
        return []
    own = _choices(result, best)
    changes = {
        each: None
        for trial in result.trials
        for each in _choices(result, trial).items()
        if each not in own.items()
    }
    found = (
        effect for setting, value in changes for effect in _effect(result, best, setting, value)
    )
    return sorted(found, key=lambda effect: effect.speed_gain)


def _choices(result: SweepResult, trial: Trial) -> dict[str, Choice]:
    return trial.recipe.values | {
        f"model.{name}": value for name, value in result.request.shape_of(trial.model).items()
    }


def _effect(result: SweepResult, best: Trial, setting: str, value: Choice) -> Iterator[Effect]:
    """From first runs, since only finalists have any other. Nothing, if it is illegal or neither tried nor priced."""
    own, problem, figures = _choices(result, best), result.problem_of(best), figures_of(best)
    wanted, changed = own | {setting: value}, None
    if setting in RECIPE_FIELDS:
        try:
            recipe = adjusted(problem, best.recipe, {setting: value})
        except BadInput:
            return
        wanted, changed = wanted | recipe.values, (problem, recipe)
    elif setting.startswith("model."):
        shape = {
            key.removeprefix("model."): each
            for key, each in wanted.items()
            if key.startswith("model.")
        }
        shaped = (
            each for each in result.request.problems if result.request.shape_of(each.model) == shape
        )
        for its in shaped:
            with suppress(BadInput):
                changed = its, adjusted(its, best.recipe, {})
    alike = [each for each in result.ranked if figures_of(each).evidence == figures.evidence]
    evidence = "predicted"
    if trial := next((each for each in alike if _choices(result, each) == wanted), None):
        then = figures_of(trial)
        faster, fuller = (
            figures.step_time_s / then.step_time_s,
            then.peak_bytes / max(1, figures.peak_bytes),
        )
        evidence = then.evidence
    elif changed:
        now, other = (predict(its, [each])[each] for its, each in ((problem, best.recipe), changed))
        trial = next((each for each in result.failed if _choices(result, each) == wanted), None)
        faster, fuller = now.step_time_s / other.step_time_s, other.peak_bytes / now.peak_bytes
    else:
        return
    forced = [
        f"{name}={as_typed(each)}"
        for name, each in wanted.items()
        if each != own[name] and name != setting
    ]
    with_it = (
        (each.number, figures.step_time_s / figures_of(each).step_time_s - 1)
        for each in alike
        if _choices(result, each)[setting] == value
    )
    yield Effect(
        setting=setting,
        value=as_typed(own[setting]),
        other=as_typed(value) + f" (with {', '.join(forced)})" * bool(forced),
        speed_gain=faster - 1,
        peak_gain=fuller - 1,
        evidence=evidence,
        trial=trial.number if trial else None,
        fastest_with_it=max(with_it, key=lambda pair: pair[1], default=None),
        failure=trial.outcome.status if trial and not trial.outcome.figures else None,
    )
