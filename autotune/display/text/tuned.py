"""Put the tuned command into words: its edits, the time they save, and what else would help."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from autotune.display.text.lines import Line, under_heading
from autotune.frameworks.vocabulary import advice_in_words
from autotune.inputs.commands.draft import as_word
from autotune.schema.problem import Problem
from autotune.schema.reports import Observed
from autotune.schema.result import SweepResult
from autotune.schema.trial import Trial
from autotune.schema.tuned import Edit, TunedCommand

SLOWER_OVER_ALL = (
    "over all your data it is projected to be slower than yours, since a few long rows pad whole "
    "micro-batches. Pin a smaller recipe.micro_batch, or cut or pack the long rows"
)
DURATION_UNITS = (("days", 86_400), ("h", 3600), ("min", 60))
ADVISED_WAIT_SHARE = 0.05
NOTABLE_PADDING_SHARE = 0.005


def edit_lines(edits: Sequence[Edit]) -> Iterator[Line]:
    """Yield the edits, under the file or the command that each is made in."""
    texts = []
    by_place = sorted(edits, key=lambda edit: [other.place for other in edits].index(edit.place))
    for place, in_place in groupby(by_place, key=lambda edit: edit.place):
        texts.append(f"in {place}")
        texts += [f"  {edit.key}: {_shown(edit.old)} -> {_shown(edit.new)}" for edit in in_place]
    yield from under_heading("Edit", texts)


def training_lines(tuned: TunedCommand, *, is_timed: bool = True) -> Iterator[Line]:
    """Yield the time for the whole training, before and after the edits."""
    before_s, after_s = tuned.training_s
    if after_s:
        times = _duration(after_s)
        if before_s and tuned.edits:
            times = f"{_duration(before_s)} -> {times}"
        evidence = "projected" if is_timed else "predicted"
        yield "Training", f"{times} for all its steps, {evidence}, without saving or evaluation"
        if before_s and after_s > before_s and tuned.edits:
            yield "Caution", SLOWER_OVER_ALL


def suggestion_lines(problem: Problem, tuned: TunedCommand) -> Iterator[Line]:
    """Yield the settings that would be faster, but were not searched."""
    if tuned.suggestions:
        gains = [
            f"{advice_in_words(problem, item.setting)} {item.gain:+.0%}"
            for item in tuned.suggestions
        ]
        yield from under_heading(
            "Lossy",
            [*gains, "These gains are predicted. Each changes the training: add it to try it"],
        )


def observed_lines(result: SweepResult, best: Trial) -> Iterator[Line]:
    """Yield what the hook saw of the winner's batches and its loss."""
    observed = best.outcome.observed
    if observed is None:
        return
    yield "Data", _describe_data(observed)
    if observed.data_wait_share > ADVISED_WAIT_SHARE:
        yield "", "to wait less, tokenize before training, or raise dataloader_num_workers"
    if observed.memory_caveat:
        yield "Caution", f"memory was measured on {observed.memory_caveat}. Another may need more"
    if observed.reweights_tokens:
        yield (
            "Caution",
            "this trainer gives each micro-batch the same weight in the loss, whatever its length, "
            "so another micro-batch weighs the tokens a little differently",
        )
    if observed.loss_difference is not None and best.recipe != result.request.baseline:
        yield "Loss", f"{observed.loss_difference:+.1e} from the baseline's, on the same batches"
    elif best.recipe != result.request.baseline:
        yield "Loss", "not compared with the baseline's: the two have no loss on the same batches"


def _describe_data(observed: Observed) -> str:
    text = f"{observed.tokens_per_step:,.0f} tokens a step"
    padding = 1 - observed.tokens_per_step / (observed.padded_tokens_per_step or 1)
    if observed.padded_tokens_per_step and padding > NOTABLE_PADDING_SHARE:
        text += f", {observed.padded_tokens_per_step:,.0f} with padding"
    if observed.data_wait_share:
        text += f"; {observed.data_wait_share:.0%} of a step is spent waiting for data"
    return text


def _shown(value: object) -> str:
    return "not set" if value is None else as_word(value)


def _duration(time_s: float) -> str:
    for unit, unit_s in DURATION_UNITS:
        if time_s >= 2 * unit_s:
            return f"{time_s / unit_s:.1f} {unit}"
    return f"{time_s:.1f} s"
