"""Work out what each of the winner's choices is worth, by changing one at a time."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from autotune.display.text.speeds import gain_certainty
from autotune.frameworks.legality import adjusted
from autotune.frameworks.vocabulary import field_in_words, settings_in_words, value_in_words
from autotune.priors.predict import predict
from autotune.schema.comparable import speed_groups
from autotune.schema.errors import BadInput
from autotune.schema.outcome import Status
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Choice, Recipe
from autotune.schema.result import SweepResult
from autotune.schema.trial import Trial, figures_of

SettingValues = dict[str, Choice]
"""A recipe's values by field, and the searched model's by `model.` and its field."""


@dataclass(frozen=True, kw_only=True)
class Effect:
    """This is the effect of changing one of the winner's choices, and only what that forces."""

    setting: str
    value: str
    """The winner's value."""
    other: str
    """The value that it is changed to, with the changes that this forces."""
    speed_gain: float
    """The change in speed, as a share of the winner's."""
    peak_gain: float
    """The change in peak memory, as a share of the winner's."""
    evidence: str
    certainty: str
    """How well the change in speed is known, as `gain_certainty` words it."""
    trial: int | None
    """The number of the trial that ran the changed recipe, if one did."""
    fastest_with_it: tuple[int, float, str] | None
    """The number, gain and certainty of the fastest trial with that value. More may differ."""
    failure: Status | None = None
    """How the trial of the changed recipe failed, if it did. This overrules the gains."""


class _Gains(NamedTuple):
    speed: float
    peak: float
    evidence: str


def effects(result: SweepResult) -> list[Effect]:
    """Return the effect of each other value that any trial had, the costliest change first."""
    best = result.best
    if best is None:
        return []
    ranked, *_ = speed_groups(result.problem, (trial.recipe.technique for trial in result.trials))
    if best.recipe.technique not in ranked:  # Every other technique failed.
        ranked = (best.recipe.technique,)
    trials = [
        trial
        for trial in result.trials
        if trial.recipe.technique in ranked and trial not in result.set_apart
    ]
    tried = [choice for trial in trials for choice in _choices(result, trial).items()]
    winning = _choices(result, best).items()
    changes = [choice for choice in dict.fromkeys(tried) if choice not in winning]
    found = [_effect(result, best, setting, value) for setting, value in changes]
    return sorted(filter(None, found), key=lambda effect: effect.speed_gain)


def _effect(result: SweepResult, best: Trial, setting: str, value: Choice) -> Effect | None:
    """Return one change's effect, or None if it is illegal, or is neither tried nor estimable."""
    winning = _choices(result, best)
    wanted = winning | {setting: value}
    changed = None
    if setting in RECIPE_FIELDS:
        problem = result.problem_of(best)
        try:
            recipe = adjusted(problem, best.recipe, {setting: value})
        except BadInput:
            return None
        wanted |= recipe.values
        changed = problem, recipe
    elif setting.startswith("model."):
        changed = _on_other_model(result, best.recipe, wanted)

    trial = _trial_with(result, _comparable_trials(result, best), wanted)
    certainty = ""
    if trial:
        gains = _observed_gains(best, trial)
        certainty = gain_certainty(result, trial)
    elif changed:
        gains = _predicted_gains(result.problem_of(best), best.recipe, *changed)
        trial = _trial_with(result, result.failed, wanted)
    else:
        return None
    return Effect(
        setting=field_in_words(result.problem, setting),
        value=value_in_words(result.problem, setting, winning[setting], best.recipe),
        other=_describe_change(result.problem, best.recipe, setting, winning, wanted),
        speed_gain=gains.speed,
        peak_gain=gains.peak,
        evidence=gains.evidence,
        certainty=certainty,
        trial=trial.number if trial else None,
        fastest_with_it=_fastest_with(result, best, setting, value),
        failure=trial.outcome.status if trial and not trial.outcome.figures else None,
    )


def _choices(result: SweepResult, trial: Trial) -> SettingValues:
    shape = result.request.shape_of(trial.model)
    return trial.recipe.values | {f"model.{name}": value for name, value in shape.items()}


def _on_other_model(
    result: SweepResult, recipe: Recipe, wanted: SettingValues
) -> tuple[Problem, Recipe] | None:
    """Return the wanted model's problem with the recipe adjusted to it, if that is legal."""
    shape = {name: wanted[f"model.{name}"] for name in result.request.model_axes}
    for problem in reversed(result.request.problems):
        if result.request.shape_of(problem.model) == shape:
            with suppress(BadInput):
                return problem, adjusted(problem, recipe, {})
    return None


def _comparable_trials(result: SweepResult, best: Trial) -> list[Trial]:
    """Return the finished trials whose figures have the same evidence as the winner's."""
    evidence = figures_of(best).evidence
    return [trial for trial in result.rivals if figures_of(trial).evidence == evidence]


def _trial_with(
    result: SweepResult, trials: Iterable[Trial], wanted: SettingValues
) -> Trial | None:
    return next((trial for trial in trials if _choices(result, trial) == wanted), None)


def _observed_gains(best: Trial, other: Trial) -> _Gains:
    before, after = figures_of(best), figures_of(other)
    return _Gains(
        speed=before.time_per_batch_s / after.time_per_batch_s - 1,
        peak=after.peak_bytes / max(1, before.peak_bytes) - 1,
        evidence=after.evidence,
    )


def _predicted_gains(
    problem: Problem, recipe: Recipe, other_problem: Problem, other_recipe: Recipe
) -> _Gains:
    before = predict(problem, [recipe])[recipe]
    after = predict(other_problem, [other_recipe])[other_recipe]
    return _Gains(
        speed=before.step_time_s / after.step_time_s - 1,
        peak=after.peak_bytes / before.peak_bytes - 1,
        evidence="predicted",
    )


def _fastest_with(
    result: SweepResult, best: Trial, setting: str, value: Choice
) -> tuple[int, float, str] | None:
    with_value = [
        trial
        for trial in _comparable_trials(result, best)
        if _choices(result, trial)[setting] == value
    ]
    if not with_value:
        return None
    fastest = min(with_value, key=lambda trial: figures_of(trial).time_per_batch_s)
    return fastest.number, _observed_gains(best, fastest).speed, gain_certainty(result, fastest)


def _describe_change(
    problem: Problem, recipe: Recipe, setting: str, winning: SettingValues, wanted: SettingValues
) -> str:
    """Return the setting's new value with the changes that it forces, such as "2 (with zero=1)"."""
    forced = [
        settings_in_words(problem, {name: value}, recipe)
        for name, value in wanted.items()
        if name != setting and value != winning[name]
    ]
    text = value_in_words(problem, setting, wanted[setting], recipe)
    return f"{text} (with {', '.join(forced)})" if forced else text
