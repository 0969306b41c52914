"""This module turns real text into batches of tokens."""

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import torch

from autotune.schema.job import Job

BYTE_TOKENS = 256
WORD = re.compile(r" ?\w+| ?[^\w\s]+|\s+")
PADDING = -100  # a target that the loss leaves out, as torch's does by default


class MicroBatch(NamedTuple):
    """A micro-batch is the rows of one forward and backward pass."""

    tokens_BS: torch.Tensor
    targets_BS: torch.Tensor
    share: float
    """The weight of its mean loss in this rank's mean loss."""
    documents: list[int] | None = None
    """The lengths of the documents that its rows are packed from, one row after the other."""


@lru_cache(maxsize=1)
def tokenize(text: str, vocab: int) -> torch.Tensor:
    """Return the text's tokens, without downloading a tokenizer.

    The commonest words get a token each, and the rest are spelled in bytes.
    """
    words = WORD.findall(text)
    common = Counter(words).most_common(max(0, vocab - BYTE_TOKENS))
    word_tokens = {word: [BYTE_TOKENS + index] for index, (word, _) in enumerate(common)}
    ids: list[int] = []
    for word in words:
        ids.extend(word_tokens.get(word) or word.encode())
    # Spread the ids over the whole vocabulary, so that every shard of the embedding gets its share
    # of look-ups.
    shuffled = torch.randperm(vocab, generator=torch.Generator().manual_seed(0))
    return shuffled[torch.tensor(ids) % vocab]


def step_seed(job: Job, step: int) -> int:
    """Return the seed of a step's batch, which is the same on every rank."""
    return job.seed * 1_000_003 + step


def local_batch(tokens: torch.Tensor, job: Job, step: int, dp_rank: int, dp: int) -> torch.Tensor:
    """Return this rank's rows of a step's global batch, each of seq_len + 1 tokens.

    The global batch is the same in every layout.
    """
    generator = torch.Generator().manual_seed(step_seed(job, step))
    starts = torch.randint(len(tokens), (job.global_batch,), generator=generator).chunk(dp)[dp_rank]
    return tokens[(starts[:, None] + torch.arange(job.seq_len + 1)) % len(tokens)]


def micro_batches(rows: torch.Tensor, size: int) -> list[MicroBatch]:
    """Split rows into micro-batches of `size` rows, where each token's target is the next."""
    tokens = rows[:, :-1].contiguous().split(size)
    targets = rows[:, 1:].contiguous().split(size)
    return [
        MicroBatch(tokens_BS, targets_BS, share=size / len(rows))
        for tokens_BS, targets_BS in zip(tokens, targets, strict=True)
    ]
