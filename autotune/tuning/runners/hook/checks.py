"""Check that a run is what its recipe says, and that it trains as the baseline does."""

import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from autotune.frameworks.transformers.settings import (
    changes_training,
    library_fields,
    named_fields_in_force,
    values_in_force,
)
from autotune.frameworks.vocabulary import settings_in_words, uses_tool_keys
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, LEARNING_FIELDS, Choice, Recipe, as_typed
from autotune.schema.reports import Setup, StepReport
from autotune.tuning.runners.hook.reports import RunReports

# The share by which rounding alone may move a step's loss.
ROUNDING_BY_PRECISION = {"fp32": 0.001, "bf16": 0.01, "fp16": 0.01}
LOW_PRECISION_ROUNDING = 0.03
DROPOUT_NOISE = 4
"""Dropout at rate p moves one token's loss by about this many times the root of p, in nats."""
DEVIATIONS_ALLOWED = 5
SMALLEST_REWEIGHTING = 1e-5  # in nats


@dataclass(frozen=True, kw_only=True)
class Reference:
    """This is the run that the others must train like: the baseline's, if it took a step."""

    recipe: Recipe
    setup: Setup
    steps: Sequence[StepReport]


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """This is what the ranks of one run must report."""

    problem: Problem
    recipe: Recipe
    fields: Collection[str]
    """The recipe's fields and switches that the command was told."""
    reference: Reference | None = None

    def breach(self, reports: RunReports) -> str:
        """Return how the run differs from what is expected, as far as it has come, or else ""."""
        for rank, setup in reports.setups.items():
            if setup.has_begun and (differences := self._differences(setup)):
                return (
                    f"It did not run its recipe: on rank {rank}, {'; '.join(differences)}. "
                    "The script or its tool overrides that, so change it there, or pin it."
                )
        return self._changed_batch(reports.setup, reports.steps)

    def loss_difference(self, steps: Sequence[StepReport]) -> float | None:
        """Return the mean loss less the reference's, over the steps that had the same examples."""
        differences = [loss - other for loss, other, _ in self._paired_losses(steps)]
        return statistics.fmean(differences) if differences else None

    def reweights_tokens(self, steps: Sequence[StepReport]) -> bool:
        """Return whether the weights of the tokens explain a loss that is not the reference's."""
        if self.reference is None or self.reference.recipe.micro_batch == self.recipe.micro_batch:
            return False
        gaps, token_gaps = [], []
        for step, other in self._on_the_same_examples(steps):
            if step.token_loss is not None and other.token_loss is not None:
                gaps.append(abs((step.loss or 0) - (other.loss or 0)))
                token_gaps.append(abs(step.token_loss - other.token_loss))
        return sum(gaps) > sum(token_gaps) + SMALLEST_REWEIGHTING * len(gaps)

    def disagreement(self, setup: Setup, steps: Sequence[StepReport]) -> str:
        """Return why a lossless recipe's loss is not the reference's, or else ""."""
        if self.reference is None or not _is_lossless(self.recipe, self.reference.recipe):
            return ""
        rounding = ROUNDING_BY_PRECISION.get(self.recipe.precision, LOW_PRECISION_ROUNDING)
        for number, (loss, other, targets) in enumerate(self._paired_losses(steps), start=1):
            # Each of the two runs has its own dropout masks.
            dropout = DROPOUT_NOISE * math.sqrt(2 * setup.dropout / max(1, targets))
            allowed = rounding * max(1, abs(other)) + DEVIATIONS_ALLOWED * dropout
            if abs(loss - other) > allowed:
                return (
                    f"It trains differently: on the same examples, its loss in step {number} is "
                    f"{loss:.4f} and the baseline's {other:.4f}. "
                    f"Rounding and dropout explain {allowed:.2g} at most."
                )
        return ""

    def _differences(self, setup: Setup) -> list[str]:
        if setup.settings is None:
            return []
        in_force, wanted = values_in_force(setup), self.recipe.values
        in_force |= named_fields_in_force(setup.settings, self.recipe)
        if setup.settings.packing:  # Packed rows are flattened, whatever was asked.
            del in_force[f"{EXTRA_PREFIX}padding_free"]
        if self.problem.cluster.devices == 1:  # There is nothing to shard.
            del in_force["zero"]
        if self.reference:  # These are checked only where they were edited.
            edited = self.recipe.changes_from(self.reference.recipe)
            found = library_fields(setup.settings)
            in_force |= {name: found[name] for name in found if edited.get(name) is not None}
        differences = [
            _describe_difference(self.problem, name, value, wanted[name])
            for name, value in in_force.items()
            if name in self.fields and value != wanted[name]
        ]
        global_batch = self.problem.job.global_batch
        if setup.global_batch != global_batch:
            differences.append(f"the global batch is {setup.global_batch}, not {global_batch}")
        expected = self.reference.setup.hyperparameters if self.reference else {}
        for name, value in expected.items():
            actual = setup.hyperparameters.get(name)
            if actual != value and f"{EXTRA_PREFIX}{name}" not in wanted:
                differences.append(f"{name} is {actual}, not {value}")
        return differences

    def _changed_batch(self, setup: Setup | None, steps: Sequence[StepReport]) -> str:
        """Compare the examples that were counted, since a script may ignore its arguments."""
        if self.reference is None or setup is None or not steps:
            return ""
        if any(run.settings and run.settings.packing for run in (setup, self.reference.setup)):
            return ""
        expected = {step.examples for step in self.reference.steps[:2]}
        if len(expected) > 1 or steps[0].examples in expected:
            return ""
        return (
            f"It changed the global batch: a step had {steps[0].examples} examples, and the "
            f"baseline's had {expected.pop()}. Speeds compare only at the same global batch."
        )

    def _on_the_same_examples(
        self, steps: Sequence[StepReport]
    ) -> Iterator[tuple[StepReport, StepReport]]:
        """Yield each step with the reference's, until their examples part."""
        for step, other in zip(steps, self.reference.steps if self.reference else (), strict=False):
            # Images have no checksum, so their random crops and flips cannot be told apart.
            if not step.checksum or (step.checksum, step.tokens) != (other.checksum, other.tokens):
                return
            yield step, other

    def _paired_losses(self, steps: Sequence[StepReport]) -> list[tuple[float, float, int]]:
        """Return the losses that should agree, and the number of their terms."""
        pairs = list(self._on_the_same_examples(steps))
        losses = [(step.loss, other.loss, step.targets) for step, other in pairs]
        if self.reweights_tokens(steps):  # After the first step, their weights then differ too.
            losses = [
                (step.token_loss, other.token_loss, step.targets) for step, other in pairs[:1]
            ]
        return [
            (loss, other, targets)
            for loss, other, targets in losses
            if loss is not None and other is not None and math.isfinite(loss - other)
        ]


def _is_lossless(recipe: Recipe, baseline: Recipe) -> bool:
    return not any(
        name in LEARNING_FIELDS or changes_training(name.removeprefix(EXTRA_PREFIX), value)
        for name, value in recipe.changes_from(baseline).items()
    )


def _describe_difference(problem: Problem, field: str, found: Choice, wanted: Choice) -> str:
    text = f"{field.removeprefix(EXTRA_PREFIX)} is {as_typed(found)}, not {as_typed(wanted)}"
    if not uses_tool_keys(problem):
        return text
    return f"it has {settings_in_words(problem, {field: found})} ({text})"
