"""Real text as batches of tokens."""

import re
from collections import Counter
from functools import lru_cache

import torch

from autotune.schema.job import Job

BYTE_TOKENS = 256
WORD = re.compile(r" ?\w+| ?[^\w\s]+|\s+")


@lru_cache(maxsize=1)
def tokenize(text: str, vocab: int) -> torch.Tensor:
    """The commonest words get a token each, and the rest are spelled in bytes. No tokenizer is downloaded."""
    words = WORD.findall(text)
    common = Counter(words).most_common(max(0, vocab - BYTE_TOKENS))
    word_tokens = {word: [BYTE_TOKENS + index] for index, (word, _) in enumerate(common)}
    tokens = torch.tensor([token for word in words for token in word_tokens.get(word) or word.encode()])
    # Spread the ids over the whole vocabulary, so that every shard of the embedding gets its share of look-ups.
    return torch.randperm(vocab, generator=torch.Generator().manual_seed(0))[tokens % vocab]


def local_batch(tokens: torch.Tensor, job: Job, step: int, dp_rank: int, dp: int) -> torch.Tensor:
    """This rank's rows of a step's global batch, which is the same in every layout. A row has seq_len + 1 tokens."""
    generator = torch.Generator().manual_seed(job.seed * 1_000_003 + step)
    starts = torch.randint(len(tokens), (job.global_batch,), generator=generator).chunk(dp)[dp_rank]
    return tokens[(starts[:, None] + torch.arange(job.seq_len + 1)) % len(tokens)]
