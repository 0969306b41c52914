"""Name recipes for a reader. A fine-tuning tool's names are long, so a table shortens them."""

from collections.abc import Iterator, Sequence

from autotune.display.text.lines import Line
from autotune.frameworks.vocabulary import recipes_in_words, trial_in_words, uses_tool_keys
from autotune.planning.estimate import Estimate
from autotune.schema.result import SweepResult
from autotune.schema.trial import Trial


def trial_name(result: SweepResult, trial: Trial) -> str:
    """Return the trial's whole name. `result.label` is the short one that records have."""
    return trial_in_words(result.request, trial.model, trial.recipe)


def split_names(estimates: Sequence[Estimate]) -> tuple[str, list[str]]:
    """Return the words that a table's recipes share, and the rest of each one's name."""
    return recipes_in_words([(row.problem, row.recipe) for row in estimates])


def estimate_names(estimates: Sequence[Estimate]) -> tuple[str, list[str]]:
    """Return a sentence on what a table's recipes share, which may be empty, and their cells."""
    shared, names = split_names(estimates)
    return _shared_sentence(shared), names


def trial_names(result: SweepResult, trials: Sequence[Trial]) -> tuple[str, list[str]]:
    """Return the same for a table of trials."""
    if result.request.model_axes or not uses_tool_keys(result.problem):
        return "", [trial_name(result, trial) for trial in trials]
    shared, names = recipes_in_words([(result.problem_of(trial), trial.recipe) for trial in trials])
    return _shared_sentence(shared), names


def nested_key_lines(estimates: Sequence[Estimate]) -> Iterator[Line]:
    """Yield where a key belongs whose whole path would not fit in a table."""
    if any("sync_each_batch=" in estimate.name for estimate in estimates):
        yield "Keys", "sync_each_batch is in accelerator_config.gradient_accumulation_kwargs"


def _shared_sentence(shared: str) -> str:
    return f"Each of these recipes also has {shared}." if shared else ""
