"""Project the time of the user's whole training from the few steps of a trial."""

from collections.abc import Sequence

import numpy as np

from autotune.frameworks.launch import steps_of
from autotune.frameworks.transformers.settings import switches_of
from autotune.schema.request import Request
from autotune.schema.trial import Trial, figures_of


def training_time_s(request: Request, trial: Trial | None) -> float | None:
    """Return the time for all the steps of the training, if their number is known."""
    if trial is None:
        return None
    observed = trial.outcome.observed
    steps = observed.planned_steps if observed else steps_of(request.problem)
    return (
        steps * figures_of(trial).step_time_s * _mean_over_timed(request, trial) if steps else None
    )


def _mean_over_timed(request: Request, trial: Trial) -> float:
    """Return the work in a mean step of all the data, over that in the steps that were timed."""
    setup, job, observed = request.setup, request.problem.job, trial.outcome.observed
    if not (setup and setup.settings and setup.longest_rows and observed and job.padded):
        return 1
    switches = switches_of(setup.settings, trial.recipe)
    if switches["packing"]:
        return 1
    by_real_tokens = job.tokens_per_step / observed.tokens_per_step
    if switches["padding_free"] or switches["group_by_length"]:
        return by_real_tokens
    # A rare long row pads its whole micro-batch, and the timed steps may not have had one.
    sequences = trial.recipe.micro_batch * job.sequences_per_example
    lengths = setup.longest_rows.sequence_lengths(job.sequences_per_example)
    padded_tokens = job.sequences_per_step * _expected_longest(lengths, sequences)
    return max(by_real_tokens, padded_tokens / observed.padded_tokens_per_step)


def _expected_longest(lengths: Sequence[int], count: int) -> float:
    """Return the mean length of the longest of `count` rows that are drawn from these."""
    chance_of_at_most = np.linspace(0, 1, len(lengths) + 1) ** count
    return float(np.sort(lengths) @ np.diff(chance_of_at_most))
