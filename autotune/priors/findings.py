"""The sizing rules that a recipe breaks, each with its best fix and the gain that is predicted."""

from dataclasses import dataclass, replace

from autotune.frameworks.legality import adjusted, may_be_advised
from autotune.frameworks.vocabulary import advice_in_words
from autotune.priors.predict import predict
from autotune.priors.sizing import SIZING_RULES, Proposal
from autotune.schema.errors import BadInput
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe, as_typed

SMALLEST_GAIN = 0.005
# Padding adds a little memory even to a recipe that does not fit, and is still worth knowing of.
PADDING_ALLOWANCE = 1.02


@dataclass(frozen=True)
class Finding:
    """A broken sizing rule, and how to mend it."""

    rule: str
    message: str
    gain: float
    """The share by which the fix raises the tokens per second."""
    fix: tuple[str, ...]
    """The overrides that apply it."""


def findings_of(problem: Problem, recipe: Recipe, *, model_only: bool = False) -> list[Finding]:
    """Return the findings, the costliest first. Each is estimated alone, so gains do not add up."""
    before = predict(problem, [recipe])[recipe]
    findings = []
    for rule, check in SIZING_RULES.items():
        fixes = [
            _finding(rule, proposal, problem, recipe, before)
            for proposal in check(problem, recipe)
            if proposal.model or proposal.is_for_plans or not model_only
        ]
        best = max(filter(None, fixes), key=lambda finding: finding.gain, default=None)
        if best:
            findings.append(best)
    return sorted(findings, key=lambda finding: -finding.gain)


def _finding(
    rule: str, proposal: Proposal, problem: Problem, recipe: Recipe, before: Prediction
) -> Finding | None:
    """Return None if the fix is illegal, gains too little, or takes the recipe out of memory."""
    if proposal.model and problem.model.architecture:  # another size would take another reading
        return None
    try:
        fixed_problem = replace(problem, model=replace(problem.model, **proposal.model))
        fixed = adjusted(fixed_problem, recipe, proposal.recipe)
    except BadInput:
        return None
    if (fixed_problem, fixed) == (problem, recipe):
        return None
    if not may_be_advised(fixed_problem, fixed, (problem, recipe)):
        return None

    after = predict(fixed_problem, [fixed])[fixed]
    gain = before.step_time_s / after.step_time_s - 1
    allowed_bytes = before.peak_bytes * (PADDING_ALLOWANCE if proposal.model else 1)
    fits = after.fit_probability >= 0.5 or after.peak_bytes <= allowed_bytes
    if gain < SMALLEST_GAIN or not fits:
        return None

    fix = [f"model.{key}={as_typed(value)}" for key, value in proposal.model.items()]
    fix += [f"recipe.{key}={as_typed(value)}" for key, value in fixed.changes_from(recipe).items()]
    advice = proposal.fix or f"set {advice_in_words(problem, ' '.join(fix), fixed)}"
    shown_gain = f"{gain:+.0%}" if gain >= 0.02 else f"{gain:+.1%}"
    return Finding(rule, f"{proposal.fault}: {advice}, {shown_gain}", gain, tuple(fix))
