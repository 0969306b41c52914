"""Sequences that differ in length are padded to their micro-batch's longest, or packed."""

import random
from itertools import chain

import torch
from torch import Tensor

from autotune.schema.job import Job
from autotune.schema.lengths import Lengths, typical_batch

from .data import PADDING, MicroBatch, micro_batches, step_seed


def varied_micro_batches(
    rows: Tensor, job: Job, size: int, *, step: int, dp_rank: int, longest: bool
) -> list[MicroBatch]:
    """Return this rank's micro-batches of a step, with lengths drawn from the job's.

    `rows` are this rank's, at full length. `longest` asks for the worst case, on which memory is
    judged.
    """
    assert job.lengths is not None
    full_length = micro_batches(rows, size)
    generator = random.Random(step_seed(job, step))
    # Lengths are drawn for the global batch, and these are each micro-batch's rows in it.
    first_rows = range(dp_rank * len(rows), (dp_rank + 1) * len(rows), size)
    spans = [slice(first, first + size) for first in first_rows]

    if job.packing:
        lengths = job.lengths
        if longest:
            lengths = Lengths(max=lengths.max, strata=(lengths.max,))
        by_row = [fill_row(lengths, job.seq_len, generator) for _ in range(job.global_batch)]
        return [
            micro_batch._replace(documents=list(chain.from_iterable(by_row[span])))
            for micro_batch, span in zip(full_length, spans, strict=True)
        ]
    if longest:
        return full_length
    # Every step has the same lengths in a new order, and so the same count of real tokens.
    row_lengths = generator.sample(typical_batch(job.lengths, job.global_batch), job.global_batch)
    tokens_per_rank = sum(row_lengths) * len(rows) / job.global_batch
    return [
        _padded(micro_batch, row_lengths[span], tokens_per_rank)
        for micro_batch, span in zip(full_length, spans, strict=True)
    ]


def fill_row(lengths: Lengths, seq_len: int, generator: random.Random) -> list[int]:
    """Return the lengths of documents that fill one row. The last is cut at the row's end."""
    documents = []
    tokens_left = seq_len
    while tokens_left:
        drawn = max(1, round(generator.choice(lengths.strata)))
        documents.append(min(tokens_left, drawn))
        tokens_left -= documents[-1]
    return documents


def _padded(full: MicroBatch, lengths: list[int], tokens_per_rank: float) -> MicroBatch:
    """Return the micro-batch cut to its longest sequence, with no targets beyond each one's end.

    Attention is causal, so the tokens there change nothing if the loss leaves them out.
    """
    width = max(lengths)
    tokens_BS, targets_BS = full.tokens_BS[:, :width], full.targets_BS[:, :width]
    is_padding_BS = torch.arange(width) >= torch.tensor(lengths)[:, None]
    targets_BS = targets_BS.masked_fill(is_padding_BS.to(targets_BS.device), PADDING)
    return MicroBatch(tokens_BS.contiguous(), targets_BS, sum(lengths) / tokens_per_rank)
