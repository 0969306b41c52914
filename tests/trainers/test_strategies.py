"""These strategies only save memory. test_techniques.py has their losses in mixes."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from autotune.schema.recipe import Recipe
from autotune.trainers.blocks.norm import RMSNorm
from autotune.trainers.data import PADDING
from autotune.trainers.loss import apply_fused_loss
from autotune.trainers.memory import LiveTensorBytes
from autotune.trainers.model import Decoder
from support.grids import BESIDE_A_STRATEGY, PARITY
from support.pairwise import Case
from support.parity import LOSSLESS, curve, parity_problem
from support.problems import ALIGNED_MODELS, LLAMA

heavy = pytest.mark.heavy


def test_only_these_pairs_are_refused():
    streams = ("parameters", "disk", "disk_in_backward", "everything")
    steps_on_host = ("optimizer", "state_on_disk", *streams)
    pairs = itertools.product(LOSSLESS, BESIDE_A_STRATEGY)
    assert {"+".join(pair) for pair in pairs if Case("deepseek", 2, pair) not in PARITY.full} == {
        *(f"{one}+zero{zero}" for one in streams for zero in range(3)),
        *(f"{one}+{other}" for one in steps_on_host for other in ("sp", "1f1b", "ep")),
        "activations+sp",
        "activations+1f1b",
        "in_backward+zero0",
        "in_backward+zero1",
        "in_backward+1f1b",
    }


@heavy
@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_a_quantised_layer_is_done_with_its_weight_before_backward_updates_it(ranks, offload):
    problem = parity_problem(ALIGNED_MODELS["gpt2"], 1, grad_clip=None)
    problem = replace(problem, emulate=True)
    fields = {
        "precision": "mxfp8",
        "master_weights": False,
        "grad_dtype": "bf16",
        "micro_batch": 8,
        "offload": offload,
    }
    losses, _ = curve(ranks, problem, optimizer_in_backward=True, **fields)
    assert losses == curve(ranks, problem, **fields)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_norm_is_torchs_and_keeps_only_its_input(dtype):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 4, 64, 32, dtype=dtype)
    norm, saved = RMSNorm(32, 1e-5, dtype=dtype), []
    torch.nn.init.normal_(norm.weight)
    inputs = x.requires_grad_(), norm.weight

    def note_size(tensor):
        saved.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note_size, lambda tensor: tensor):
        ours = norm(x)
    theirs = F.rms_norm(x.float(), (32,), norm.weight.float(), 1e-5).to(dtype)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(theirs, inputs, grad)
    )
    assert x.nbytes < sum(saved) < 1.1 * x.nbytes


def test_the_fused_loss_is_torchs_and_never_holds_the_logits():
    torch.manual_seed(0)
    decoder, x = Decoder(LLAMA), torch.randn(3, 700, LLAMA.hidden, requires_grad=True)
    targets = torch.randint(LLAMA.vocab, (3, 700)).masked_fill(torch.rand(3, 700) < 0.3, PADDING)
    inputs = x, decoder.head.weight
    theirs = F.cross_entropy(decoder.head(x).flatten(0, 1), targets.flatten())
    apply_fused_loss(decoder, Recipe(fused_loss=True))
    meter = LiveTensorBytes(2**30)
    with meter.watching():
        ours = decoder.head(x, targets_BS=targets)
        grads = torch.autograd.grad(3 * ours, inputs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(grads, torch.autograd.grad(3 * theirs, inputs), atol=1e-7, rtol=1e-4)
    assert meter.peak_bytes < targets.numel() * LLAMA.vocab * 4 / 2
