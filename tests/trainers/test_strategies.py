"""The strategies that only save memory give the plain run's losses, alone and beside the other techniques."""

import itertools
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from autotune.schema.errors import BadInput
from autotune.schema.recipe import Recipe
from autotune.trainers.blocks.norm import RMSNorm
from autotune.trainers.data import PADDING
from autotune.trainers.loss import apply_fused_loss
from autotune.trainers.memory import LiveTensorBytes
from autotune.trainers.model import Decoder
from support.parity import LOSSLESS, assert_trains_as_one_process, curve, legal_recipe, parity_problem
from support.problems import ALIGNED_MODELS, DEEP_MODELS, DEEPSEEK, LLAMA, QWEN

heavy = pytest.mark.heavy

QUICK = ("in_backward", "disk_in_backward", "everything")
BESIDE = {
    **{f"zero{zero}": {"zero": zero} for zero in range(4)},
    "bf16": {"precision": "bf16"},
    "cp": {"cp": 2},
    "sp": {"tp": 2, "sequence_parallel": True},
    "pp": {"pp": 2},
    "ep": {"ep": 2},
}


def problem_and_recipe(model, devices, fields):
    """An update in backward needs one micro-batch and no clip."""
    in_backward = fields.get("optimizer_in_backward")
    problem = parity_problem(model, devices, **({"grad_clip": None} if in_backward else {}))
    dp = devices // (fields.get("tp", 1) * fields.get("cp", 1) * fields.get("pp", 1))
    return problem, legal_recipe(problem, {"micro_batch": 8 // dp if in_backward else 2, **fields})


def pairs():
    for (one, first), (other, second) in itertools.product(LOSSLESS.items(), BESIDE.items()):
        with suppress(BadInput):
            yield pytest.param(*problem_and_recipe(DEEPSEEK, 2, first | second), id=f"{one}+{other}")


@pytest.mark.parametrize("strategy", [pytest.param(name, marks=[heavy] * (name not in QUICK)) for name in LOSSLESS])
@pytest.mark.parametrize(
    ("model", "devices"),
    [(QWEN, 2), *(pytest.param(model, 1, marks=heavy, id=name) for name, model in DEEP_MODELS.items())],
)
def test_a_strategy_equals_the_plain_run(ranks, model, devices, strategy):
    assert_trains_as_one_process(ranks, *problem_and_recipe(model, devices, LOSSLESS[strategy]))


@heavy
@pytest.mark.parametrize(("problem", "recipe"), list(pairs()))
def test_a_strategy_beside_a_technique_equals_the_plain_run(ranks, problem, recipe):
    assert_trains_as_one_process(ranks, problem, recipe)


def test_only_these_pairs_are_refused():
    streams = ("parameters", "disk", "disk_in_backward", "everything")
    steps_on_host = ("optimizer", "state_on_disk", *streams)
    assert {"+".join(pair) for pair in itertools.product(LOSSLESS, BESIDE)} - {pair.id for pair in pairs()} == {
        *(f"{one}+zero{zero}" for one in streams for zero in range(3)),
        *(f"{one}+{other}" for one in steps_on_host for other in ("sp", "pp", "ep")),
        *("activations+sp", "activations+pp", "in_backward+zero0", "in_backward+zero1", "in_backward+pp"),
    }


@heavy
@pytest.mark.parametrize("strategy", ["mlp", "everything"])
def test_a_compiled_strategy_equals_the_plain_run(ranks, strategy):
    assert_trains_as_one_process(ranks, *problem_and_recipe(QWEN, 2, LOSSLESS[strategy] | {"compile": True}))


@heavy
@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_a_quantised_layer_is_done_with_its_weight_before_backward_updates_it(ranks, offload):
    problem = parity_problem(ALIGNED_MODELS["gpt2"], 1, grad_clip=None)
    problem = replace(problem, emulate=True)
    fields = {"precision": "mxfp8", "master_weights": False, "grad_dtype": "bf16", "micro_batch": 8, "offload": offload}
    losses, _ = curve(ranks, problem, optimizer_in_backward=True, **fields)
    assert losses == curve(ranks, problem, **fields)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_norm_is_torchs_and_keeps_only_its_input(dtype):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 4, 64, 32, dtype=dtype)
    norm, saved = RMSNorm(32, 1e-5, dtype=dtype), []
    torch.nn.init.normal_(norm.weight)
    inputs = x.requires_grad_(), norm.weight
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.nbytes) or each, lambda each: each):
        ours = norm(x)
    theirs = F.rms_norm(x.float(), (32,), norm.weight.float(), 1e-5).to(dtype)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(theirs, inputs, grad))
    assert x.nbytes < sum(saved) < 1.1 * x.nbytes


def test_the_fused_loss_is_torchs_and_never_holds_the_logits():
    torch.manual_seed(0)
    decoder, x = Decoder(LLAMA), torch.randn(3, 700, LLAMA.hidden, requires_grad=True)
    targets = torch.randint(LLAMA.vocab, (3, 700)).masked_fill(torch.rand(3, 700) < 0.3, PADDING)
    inputs = x, decoder.head.weight
    theirs = F.cross_entropy(decoder.head(x).flatten(0, 1), targets.flatten())
    apply_fused_loss(decoder, Recipe(fused_loss=True))
    with (meter := LiveTensorBytes(2**30)).watching():
        ours = decoder.head(x, targets_BS=targets)
        grads = torch.autograd.grad(3 * ours, inputs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(grads, torch.autograd.grad(3 * theirs, inputs), atol=1e-7, rtol=1e-4)
    assert meter.peak_bytes < targets.numel() * LLAMA.vocab * 4 / 2
