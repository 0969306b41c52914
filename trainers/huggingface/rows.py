"""These are the rows of text that a trial trains on. Every recipe has the same ones in a step."""

import random
from typing import NamedTuple

from torch import Tensor

from autotune.schema.lengths import Lengths, typical_batch
from autotune.schema.run import Run

from ..data import local_batch, step_seed, tokenize
from ..lengths import fill_row

SPECIAL_TOKENS = 2  # No text has the first ids, which are for padding and for the end of a text.


class Row(NamedTuple):
    """A row is one sequence, or several that are packed together."""

    tokens_S: Tensor
    documents: list[int]
    """The lengths of the sequences in it."""


def rows_of(run: Run, vocab: int, *, step_rows: int | None = None) -> list[Row]:
    """Return the rows of all the run's steps in order, or the first `step_rows` of each.

    If lengths vary, warm-up steps get the longest, on which memory is judged.
    """
    job = run.problem.job
    tokens = tokenize(run.text, vocab).clamp(min=SPECIAL_TOKENS)
    rows = []
    for step in range(1, run.steps + 1):
        full_rows = local_batch(tokens, job, step, dp_rank=0, dp=1)[:step_rows]
        for full, documents in zip(full_rows, _documents(run, step), strict=False):
            rows.append(Row(full[: sum(documents)], documents))
    return rows


def _documents(run: Run, step: int) -> list[list[int]]:
    """Return the lengths of the sequences in each of a step's rows."""
    job, is_warmup = run.problem.job, step <= run.warmup_steps
    generator = random.Random(step_seed(job, step))
    if job.lengths is None or (is_warmup and not job.packing):
        return [[job.seq_len]] * job.global_batch
    if job.packing:
        longest = Lengths(max=job.lengths.max, strata=(job.lengths.max,))
        lengths = longest if is_warmup else job.lengths
        return [fill_row(lengths, job.seq_len, generator) for _ in range(job.global_batch)]
    # Every step has the same lengths in a new order, and so the same count of real tokens.
    typical = typical_batch(job.lengths, job.global_batch)
    return [[length] for length in generator.sample(typical, job.global_batch)]
