"""The sizing rules that a recipe breaks, each with its best fix and what the time model says that it gains."""

from dataclasses import dataclass, replace

from autotune.frameworks.legality import adjusted, may_be_advised
from autotune.priors.predict import predict
from autotune.priors.sizing import SIZING_RULES, Proposal
from autotune.schema.errors import BadInput
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe, as_typed

SMALLEST_GAIN = 0.005


@dataclass(frozen=True)
class Finding:
    rule: str
    message: str
    gain: float  # in tokens a second, as a share
    fix: tuple[str, ...]  # overrides


def findings_of(problem: Problem, recipe: Recipe, *, model_only: bool = False) -> list[Finding]:
    """The costliest first. Each is priced alone, so their gains do not add up."""
    now, findings = predict(problem, [recipe])[recipe], []
    for rule, check in SIZING_RULES.items():
        proposals = (
            proposal for proposal in check(problem, recipe) if proposal.model or not model_only
        )
        priced = (_priced(rule, proposal, problem, recipe, now) for proposal in proposals)
        if best := max(filter(None, priced), key=lambda finding: finding.gain, default=None):
            findings.append(best)
    return sorted(findings, key=lambda finding: -finding.gain)


def _priced(
    rule: str, proposal: Proposal, problem: Problem, recipe: Recipe, now: Prediction
) -> Finding | None:
    """None if the fix is illegal, gains too little, or takes the recipe over the memory limit."""
    try:
        fixed_problem = replace(problem, model=replace(problem.model, **proposal.model))
        fixed = adjusted(fixed_problem, recipe, proposal.recipe)
    except BadInput:
        return None
    if (fixed_problem, fixed) == (problem, recipe) or not may_be_advised(
        fixed_problem, fixed, (problem, recipe)
    ):
        return None
    then = predict(fixed_problem, [fixed])[fixed]
    gain = now.step_time_s / then.step_time_s - 1
    # Padding adds a little memory even to a recipe that does not fit, and is still worth knowing of.
    fits = then.fit_probability >= 0.5 or then.peak_bytes <= now.peak_bytes * (
        1.02 if proposal.model else 1
    )
    if gain < SMALLEST_GAIN or not fits:
        return None
    changes = {"model": proposal.model, "recipe": fixed.changes_from(recipe)}
    fix = tuple(
        f"{section}.{key}={as_typed(value)}"
        for section in changes
        for key, value in changes[section].items()
    )
    message = f"{proposal.fault}: {proposal.fix or 'set ' + ' '.join(fix)}, {gain:+.{0 if gain >= 0.02 else 1}%}"
    return Finding(rule, message, gain, fix)
