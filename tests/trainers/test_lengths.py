"""Padded or packed, sequences that differ in length train as they would one by one."""

from dataclasses import replace

import pytest
import torch

from autotune.schema.job import Job
from autotune.schema.lengths import Lengths
from autotune.trainers.blocks.core import CoreAttention
from autotune.trainers.data import PADDING
from autotune.trainers.internals.kernels import flash_by_document
from autotune.trainers.lengths import varied_micro_batches
from autotune.trainers.model import Decoder
from support.parity import assert_trains_as_one_process, legal_recipe, parity_problem
from support.problems import DEEPSEEK, GPT_OSS, LLAMA, QWEN, make_problem, make_run

LENGTHS = Lengths.assumed(7, 16)
JOB = Job(seq_len=16, global_batch=8, lengths=LENGTHS)
ROWS = torch.randint(LLAMA.vocab, (8, 17), generator=torch.Generator().manual_seed(0))


def mean_loss_one_by_one(decoder, sequences):
    losses = [len(tokens) * decoder(tokens[None], targets[None]) for tokens, targets in sequences]
    return sum(losses) / sum(len(tokens) for tokens, _ in sequences)


def test_padding_is_not_in_the_loss_and_not_in_the_count_of_tokens():
    decoder = Decoder(LLAMA)
    parts = varied_micro_batches(ROWS, JOB, 4, step=3, dp_rank=0, longest=False)
    rows = [row for part in parts for row in zip(part.tokens_BS, part.targets_BS, strict=True)]
    sequences = [
        (tokens[targets != PADDING], targets[targets != PADDING]) for tokens, targets in rows
    ]
    loss = sum(part.share * decoder(part.tokens_BS, part.targets_BS) for part in parts)
    torch.testing.assert_close(loss, mean_loss_one_by_one(decoder, sequences))
    assert sum(len(tokens) for tokens, _ in sequences) == pytest.approx(JOB.tokens_per_step, abs=1)
    # No micro-batch is wider than its longest sequence.
    assert all((part.targets_BS[:, -1] != PADDING).any() for part in parts)
    assert any((part.targets_BS == PADDING).any() for part in parts)


@pytest.mark.parametrize(
    "model", [LLAMA, DEEPSEEK, GPT_OSS], ids=["llama", "latent", "windows-and-sinks"]
)
def test_a_packed_sequence_sees_nothing_of_its_neighbours(model):
    [part] = varied_micro_batches(
        ROWS, replace(JOB, packing=True), 8, step=3, dp_rank=0, longest=False
    )
    decoder = Decoder(model)
    tokens = part.tokens_BS.flatten().split(part.documents)
    targets = part.targets_BS.flatten().split(part.documents)
    expected = mean_loss_one_by_one(decoder, list(zip(tokens, targets, strict=True)))
    unmasked = decoder(part.tokens_BS, part.targets_BS)
    for core in decoder.modules_of(CoreAttention):
        core.documents = part.documents
    masked = decoder(part.tokens_BS, part.targets_BS)
    assert masked.item() == pytest.approx(expected.item(), abs=1e-5)
    assert unmasked.item() != pytest.approx(expected.item(), abs=1e-4)


def test_the_gpus_kernel_for_packed_rows_is_called_as_torch_declares_it():
    q, k, v = (torch.empty(40, heads, 16, device="meta", requires_grad=True) for heads in (4, 2, 2))
    mixed = flash_by_document(q, k, v, torch.empty(4, dtype=torch.int32, device="meta"), 20, None)
    grads = torch.autograd.grad(mixed.sum(), (q, k, v))
    assert [grad.shape for grad in grads] == [q.shape, k.shape, v.shape]


def test_memory_is_that_of_the_longest_batch_and_speed_counts_real_tokens(ranks):
    problem = make_problem(devices=1, seq_len=128)
    varied = replace(problem, job=replace(problem.job, lengths=Lengths.assumed(10, 128)))
    full = ranks.train(make_run(problem, micro_batch=4)).figures
    figures = ranks.train(make_run(varied, micro_batch=4)).figures
    assert figures.peak_bytes == pytest.approx(full.peak_bytes, rel=0.01)
    assert figures.tokens_per_s_per_device * figures.step_time_s == pytest.approx(8 * 10)


@pytest.mark.parametrize(
    ("model", "packing", "fields"),
    [
        (QWEN, False, {"zero": 3, "fused_loss": True}),
        *(
            pytest.param(*case, marks=pytest.mark.heavy)
            for case in [
                (QWEN, False, {"tp": 2}),
                (DEEPSEEK, False, {"ep": 2, "recompute": "full"}),
                (QWEN, False, {"offload": "activations+optimizer", "micro_batch": 1}),
                (QWEN, True, {"zero": 3, "recompute": "selective"}),
                (GPT_OSS, True, {"cp": 2, "recompute": "full"}),
                (DEEPSEEK, True, {"tp": 2, "sequence_parallel": True}),
            ]
        ),
    ],
)
def test_a_layout_equals_one_process(ranks, model, packing, fields):
    problem = parity_problem(model, 2, lengths=LENGTHS, packing=packing)
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, fields))
