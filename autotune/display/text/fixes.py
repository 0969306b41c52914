"""Put into words the edits that make a run fit."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from autotune.display.text.lines import Line
from autotune.display.text.tuned import edit_lines
from autotune.frameworks.transformers.keys import TRAINER_KEYS
from autotune.frameworks.vocabulary import changes_in_words, settings_in_words, uses_tool_keys
from autotune.inputs.commands.draft import as_word
from autotune.planning.smallest_edit import IN_THE_SETTINGS, Fix, Fixes
from autotune.schema.problem import Problem
from autotune.schema.tuned import Edit
from autotune.schema.units import format_bytes

LIGER_KEY_PART = "liger"
DTYPE_KEYS = ("dtype", "torch_dtype", "--dtype", "--torch_dtype")


def fix_lines(fixes: Fixes) -> Iterator[Line]:
    """Yield the smallest edit key by key, and then the other ways to fit."""
    smallest, faster, larger = fixes
    if smallest:
        if not _are_our_settings(smallest.edits):
            yield from edit_lines(smallest.edits)
        if any(LIGER_KEY_PART in edit.key for edit in smallest.edits):
            yield "", "it needs the package liger-kernel"
        if not smallest.consequence and any(edit.key in DTYPE_KEYS for edit in smallest.edits):
            yield "", "the frozen matrices compute in 16 bits either way, so only rounding changes"
    if smallest and faster:
        gain = faster.estimate.tokens_per_s / smallest.estimate.tokens_per_s - 1
        edits = _fix_in_words(faster)
        yield "Faster", f"more keys are predicted to run {gain:.0%} faster, and fit too: {edits}"
    if smallest and larger:
        yield "Or", f"to keep what is learned, {_on_more_devices(larger)}"


def fix_sentence(fixes: Fixes) -> str:
    """Return what to change, as a sentence without its capital."""
    fix = fixes.smallest
    if fix is None and fixes.on_more_devices:
        return f"{_on_more_devices(fixes.on_more_devices)}. No edit fits safely on fewer."
    if fix is None:
        return (
            "use more or larger GPUs, since no small edit fits safely on these. "
            "`autotune plan cluster.devices=min` finds how many."
        )
    problem = fix.estimate.problem
    peak = format_bytes(fix.estimate.prediction.peak_bytes)
    capacity = format_bytes(problem.cluster.memory_bytes)
    text = f"set {_fix_in_words(fix)}: " if fix.edits else "run it again: "
    text += f"it is then predicted to peak at {peak} of {capacity}, with the same global batch."
    if fix.consequence:
        text += f" It {fix.consequence}, which changes what is learned, but no lossless edit fits."
    return text


def edits_in_words(problem: Problem, edits: Sequence[Edit]) -> str:
    """Return the new values, in the user's own keys and with the place of each."""
    if _are_our_settings(edits):
        return settings_in_words(problem, {edit.key: edit.new for edit in edits})
    phrases = []
    for place, in_place in groupby(edits, key=lambda edit: edit.place):
        phrases.append(f"{', '.join(map(_new_value, in_place))} in {place}")
    return ", and ".join(phrases)


def _fix_in_words(fix: Fix) -> str:
    problem, recipe = fix.estimate.problem, fix.estimate.recipe
    if not (_are_our_settings(fix.edits) and uses_tool_keys(problem)):
        return edits_in_words(problem, fix.edits)
    of_the_job = [edit for edit in fix.edits if edit.key.startswith("job.")]
    fields = [edit.key.removeprefix("recipe.") for edit in fix.edits if edit not in of_the_job]
    words = [edits_in_words(problem, of_the_job), changes_in_words(problem, recipe, fields)]
    # We derive the accumulation steps from the global batch, but a tool's user must state them.
    if "micro_batch" in fields:
        key = TRAINER_KEYS["accumulation_steps"].name
        words.append(f"{key}={problem.accumulation_steps(recipe)}")
    return ", ".join(filter(None, words))


def _are_our_settings(edits: Sequence[Edit]) -> bool:
    return all(edit.place == IN_THE_SETTINGS for edit in edits)


def _new_value(edit: Edit) -> str:
    if edit.new is None:
        return f"no {edit.key}"
    if edit.key.startswith("-"):
        return edit.key if edit.new is True else f"{edit.key} {as_word(edit.new)}"
    value = as_word(edit.new)
    has_spaces = isinstance(edit.new, str) and " " in value
    return f'{edit.key}="{value}"' if has_spaces else f"{edit.key}={value}"


def _on_more_devices(fix: Fix) -> str:
    problem = fix.estimate.problem
    edits = f", with {_fix_in_words(fix)}" if fix.edits else ""
    return f"train on {problem.cluster.devices} devices{edits}"
