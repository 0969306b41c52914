"""Real text as batches of tokens."""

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
    tokens_BS: torch.Tensor
    targets_BS: torch.Tensor
    share: float  # of its mean loss in this rank's
    documents: list[int] | None = (
        None  # the lengths that its rows are packed from, one row after the other
    )


@lru_cache(maxsize=1)
def tokenize(text: str, vocab: int) -> torch.Tensor:
    """The commonest words get a token each, and the rest are spelled in bytes. No tokenizer is downloaded."""
    words = WORD.findall(text)
    common = Counter(words).most_common(max(0, vocab - BYTE_TOKENS))
    word_tokens = {word: [BYTE_TOKENS + index] for index, (word, _) in enumerate(common)}
    tokens = torch.tensor(
        [token for word in words for token in word_tokens.get(word) or word.encode()]
    )
    # Spread the ids over the whole vocabulary, so that every shard of the embedding gets its share of look-ups.
    return torch.randperm(vocab, generator=torch.Generator().manual_seed(0))[tokens % vocab]


def local_batch(tokens: torch.Tensor, job: Job, step: int, dp_rank: int, dp: int) -> torch.Tensor:
    """This rank's rows of a step's global batch, which is the same in every layout. A row has seq_len + 1 tokens."""
    generator = torch.Generator().manual_seed(job.seed * 1_000_003 + step)
    starts = torch.randint(len(tokens), (job.global_batch,), generator=generator).chunk(dp)[dp_rank]
    return tokens[(starts[:, None] + torch.arange(job.seq_len + 1)) % len(tokens)]


def micro_batches(rows: torch.Tensor, size: int) -> list[MicroBatch]:
    pairs = zip(
        rows[:, :-1].contiguous().split(size), rows[:, 1:].contiguous().split(size), strict=True
    )
    return [MicroBatch(*pair, share=size / len(rows)) for pair in pairs]
