"""A step's micro-batches when its sequences differ in length: padded to the longest in each, or packed."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from autotune.schema.job import Job
from autotune.schema.lengths import Lengths, typical_batch

from .data import PADDING, MicroBatch, micro_batches


def varied_micro_batches(
    rows: Tensor, job: Job, size: int, *, step: int, dp_rank: int, longest: bool
) -> list[MicroBatch]:
    """`rows` are this rank's, at full length. `longest` asks for the worst case, on which memory is judged."""
    assert job.lengths is not None
    full, generator = micro_batches(rows, size), random.Random(job.seed * 1_000_003 + step)
    mine = range(dp_rank * len(rows), (dp_rank + 1) * len(rows), size)
    if job.packing:
        lengths = (
            Lengths(max=job.lengths.max, strata=(job.lengths.max,)) if longest else job.lengths
        )
        by_row = [
            list(_filling_a_row(lengths, job.seq_len, generator)) for _ in range(job.global_batch)
        ]
        return [
            each._replace(
                documents=[length for row in by_row[first : first + size] for length in row]
            )
            for each, first in zip(full, mine, strict=True)
        ]
    if longest:
        return full
    # Every step has the same lengths in a new order, and so the same count of real tokens.
    everyones = generator.sample(typical_batch(job.lengths, job.global_batch), job.global_batch)
    a_ranks_tokens = sum(everyones) * len(rows) / job.global_batch
    return [
        _padded(each, everyones[first : first + size], a_ranks_tokens)
        for each, first in zip(full, mine, strict=True)
    ]


def _filling_a_row(lengths: Lengths, room: int, generator: random.Random) -> Iterator[int]:
    """The last is cut at the row's end."""
    while room:
        yield (length := min(room, max(1, round(generator.choice(lengths.strata)))))
        room -= length


def _padded(full: MicroBatch, lengths: list[int], a_ranks_tokens: float) -> MicroBatch:
    """Attention is causal, so what follows a sequence's end changes nothing if the loss leaves it out."""
    tokens_BS, targets_BS = (each[:, : max(lengths)] for each in (full.tokens_BS, full.targets_BS))
    beyond_BS = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
    targets_BS = targets_BS.masked_fill(beyond_BS.to(targets_BS.device), PADDING)
    return MicroBatch(tokens_BS.contiguous(), targets_BS, sum(lengths) / a_ranks_tokens)
