"""LoRA, QLoRA and DoRA agree with peft and torchao, and train alike in every legal layout."""

from dataclasses import replace

import pytest
import torch

from autotune.schema.adapters import LORA_SCALE, adapter_parameters
from autotune.schema.job import Job
from autotune.trainers.adapters import nf4
from autotune.trainers.adapters.lora import AdaptedLinear, apply_adapters, row_norms
from autotune.trainers.memory import LiveTensorBytes
from autotune.trainers.model import Decoder
from autotune.trainers.weights import materialize
from support.parity import assert_trains_as_one_process, legal_recipe, parity_problem
from support.problems import DEEPSEEK, GPT2, LLAMA, QWEN, make_problem, make_run

CPU = torch.device("cpu")
RANK = 4
ADAPTERS = ["lora", "qlora", "dora"]


def built(model, **job):
    with torch.device("meta"):
        decoder = Decoder(model)
    apply_adapters(
        decoder, Job(seq_len=16, global_batch=1, lora_rank=RANK, **job), torch.float32, CPU
    )
    materialize(decoder, CPU, seed=0)
    return decoder


def unpacked(packed, shape):
    return nf4.unpack(packed, shape, nf4.pair_table(CPU, torch.float32))


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("model", [QWEN, GPT2], ids=["qwen", "gpt2"])
def test_it_trains_as_peft_does(model, adapter):
    peft = pytest.importorskip("peft")
    targets = ("query", "value", "down")
    ours, theirs = built(model, adapter=adapter, lora_targets=targets), built(model)
    adapted = {
        path: module for path, module in ours.named_modules() if isinstance(module, AdaptedLinear)
    }
    if adapter == "qlora":
        for path, module in adapted.items():
            theirs.get_submodule(path).weight.data = unpacked(module.weight, module.shape)
    config = peft.LoraConfig(
        r=RANK,
        lora_alpha=LORA_SCALE * RANK,
        target_modules=list(targets),
        use_dora=adapter == "dora",
    )
    peft.inject_adapter_in_model(config, theirs)
    for path, module in adapted.items():
        if module.lora_a is not None:
            their_a = theirs.get_submodule(path).lora_A["default"]
            their_a.weight.data = module.lora_a.detach().clone()

    def losses_and_trained_elements(decoder):
        trained = [parameter for parameter in decoder.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=0.03, eps=1e-4)
        rows = torch.randint(model.vocab, (4, 17), generator=torch.Generator().manual_seed(0))
        losses = []
        for _ in range(6):
            loss = decoder(rows[:, :-1], rows[:, 1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses, sum(parameter.numel() for parameter in trained)

    our_losses, our_count = losses_and_trained_elements(ours)
    their_losses, their_count = losses_and_trained_elements(theirs)
    assert our_losses == pytest.approx(their_losses, abs=1e-4)
    assert our_losses[-1] < our_losses[0] - 0.05
    job = Job(seq_len=16, global_batch=1, adapter=adapter, lora_rank=RANK, lora_targets=targets)
    assert our_count == their_count == model.layers * adapter_parameters(model.stack, job)


def test_nf4_has_torchaos_values_in_the_papers_bits():
    to_nf4 = pytest.importorskip("torchao.quantization").to_nf4
    matrix = torch.randn(512, 256, generator=torch.Generator().manual_seed(0))
    packed = nf4.pack(matrix.clone())
    torch.testing.assert_close(unpacked(packed, matrix.shape), to_nf4(matrix).get_original_weight())
    assert 8 * packed.nbytes / matrix.numel() == pytest.approx(4.127, abs=0.001)


@pytest.mark.parametrize("shape", [(3, 5), (33, 70), (300, 129)])
def test_nf4_takes_any_shape_and_survives_a_cast_of_its_bytes(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed = nf4.pack(matrix.clone())
    assert len(packed) == nf4.packed_bytes(matrix.numel())
    assert (unpacked(packed, shape) - matrix).norm() < 0.11 * matrix.norm()
    assert torch.equal(unpacked(packed.bfloat16(), shape), unpacked(packed, shape))
    assert not unpacked(nf4.pack(torch.zeros(shape)), shape).any()


def test_doras_norm_is_that_of_the_sum_which_it_never_forms():
    weight, a, b = torch.randn(300, 500), torch.randn(RANK, 500), torch.randn(300, RANK)
    meter = LiveTensorBytes(2**30)
    with meter.watching():
        norms = row_norms(weight, a, b)
    torch.testing.assert_close(norms, (weight + LORA_SCALE * b @ a).norm(dim=1))
    assert meter.peak_bytes < weight.nbytes / 10


@pytest.mark.heavy
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize(
    "fields",
    [
        *({"zero": zero} for zero in range(4)),
        {"zero": 3, "precision": "bf16"},
        {"cp": 2, "precision": "bf16", "recompute": "full"},
        {"offload": "activations+parameters"},
        {"offload": "optimizer", "zero": 1},
        {"zero": 3, "micro_batch": 4, "optimizer_in_backward": True, "fused_loss": True},
    ],
    ids=str,
)
def test_a_layout_equals_one_process(ranks, adapter, fields):
    problem = parity_problem(QWEN, 2, adapter=adapter, grad_clip=None)
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, fields))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "adapter", "fields"),
    [(DEEPSEEK, "dora", {"ep": 2, "zero": 3}), (QWEN, "qlora", {"compile": True})],
    ids=["ep", "compile"],
)
def test_frozen_experts_and_compiled_adapters_equal_one_process(ranks, model, adapter, fields):
    problem = parity_problem(model, 2, adapter=adapter, grad_clip=None, learning_rate=0.03)
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, fields))


@pytest.mark.heavy
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_it_lowers_the_loss_on_real_text_in_far_less_memory(ranks, adapter):
    problem = make_problem(
        replace(LLAMA, hidden=128, ffn_hidden=512), devices=1, learning_rate=1e-2, lora_rank=RANK
    )
    full = ranks.train(make_run(problem, steps=3))
    adapted = replace(problem, job=replace(problem.job, adapter=adapter))
    outcome = ranks.train(make_run(adapted, steps=12))
    tolerance = 0.02 if adapter == "qlora" else 1e-5
    assert outcome.steps[0].loss == pytest.approx(full.steps[0].loss, abs=tolerance)
    assert outcome.steps[-1].loss < outcome.steps[0].loss - 0.3
    assert outcome.figures.peak_bytes < 0.5 * full.figures.peak_bytes
