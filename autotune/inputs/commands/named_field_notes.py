"""Write the notes on a command's attention kernel and ZeRO++ that depend on the cluster."""

from collections.abc import Iterator
from dataclasses import replace

from autotune.frameworks.deepspeed.quantisation import QUANTISATION_CAUTIONS
from autotune.frameworks.legality import legal_values
from autotune.frameworks.vocabulary import settings_in_words
from autotune.inputs.commands.stack import WHERE_LEGAL, Reading
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request


def named_field_notes(reading: Reading, request: Request) -> list[str]:
    """Return the notes on what the command has, and on what the user asks to add to it."""
    baseline = request.baseline
    assert baseline is not None, "a command is its own baseline"
    return [*_refused_here(reading, request, baseline), *_on_quantising(request, baseline)]


def _refused_here(reading: Reading, request: Request, baseline: Recipe) -> Iterator[str]:
    """Yield a note on each of the command's own settings that the rules refuse."""
    problem = request.problem
    for field, own in reading.baseline.get(WHERE_LEGAL, {}).items():
        legal = legal_values(problem, field, baseline.values)
        if legal.allows(own):
            continue
        yours, estimated = (
            settings_in_words(problem, {field: value}, baseline)
            for value in (own, baseline.values[field])
        )
        yield (
            f"Your command has {yours}, but {legal.widest_refusing(own).rule}. "
            f"The command is left as it is, and estimated as if it had {estimated}."
        )


def _on_quantising(request: Request, baseline: Recipe) -> Iterator[str]:
    """Yield what an export would warn of, if edits are to turn ZeRO++ on."""
    axis = request.axes["collective_dtype"]
    if baseline.collective_dtype or not (axis is None or "int8" in axis):
        return
    quantised = replace(baseline, collective_dtype="int8")
    for caution in QUANTISATION_CAUTIONS:
        if caution.applies(request.problem, quantised):
            yield caution.sentence
