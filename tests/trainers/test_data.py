"""Text becomes tokens, and the ranks share out each step's batch of them."""

import torch

from autotune.schema.job import Job
from autotune.trainers.data import local_batch, tokenize
from support.problems import TEXT


def test_common_words_are_one_token_and_rare_ones_are_bytes():
    tokens = tokenize(" the the é the", 257).tolist()
    assert len(tokens) == 3 + len(" é".encode())
    assert tokens[0] == tokens[1] == tokens[-1]


def test_tokens_reach_every_shard_of_the_vocabulary():
    for vocab in (99, 50_257):
        tokens = tokenize(TEXT, vocab)
        assert tokens.max() < vocab
        assert set((tokens * 4 // vocab).tolist()) == {0, 1, 2, 3}


def test_ranks_share_out_one_global_batch_that_changes_each_step():
    tokens, job = torch.arange(1000), Job(seq_len=5, global_batch=8)
    whole = local_batch(tokens, job, step=1, dp_rank=0, dp=1)
    by_rank = [local_batch(tokens, job, 1, rank, 4) for rank in range(4)]
    assert torch.equal(torch.cat(by_rank), whole)
    assert torch.equal(whole[:, 1:], (whole[:, :-1] + 1) % 1000)
    assert not torch.equal(local_batch(tokens, job, 2, 0, 1), whole)


def test_a_text_shorter_than_a_sequence_repeats():
    assert local_batch(torch.arange(3), Job(seq_len=8, global_batch=1), 1, 0, 1).shape == (1, 9)
