"""Muon and GaLore agree with their references, and train alike in every legal layout."""

from unittest.mock import Mock

import pytest
import torch

from autotune.schema.job import Job
from autotune.schema.recipe import Recipe
from autotune.schema.strategies import GALORE_STEPS_PER_BASIS
from autotune.trainers import galore
from autotune.trainers.adamw import WEIGHT_DECAY, SingleTensorAdamW
from autotune.trainers.muon import Muon
from support.parity import assert_trains_as_one_process, legal_recipe, parity_problem
from support.problems import DEEPSEEK, QWEN, make_problem, make_run

JOB = Job(seq_len=1, global_batch=1, learning_rate=0.01)
SHAPES = [(32, 96), (96, 32), (64, 64)]


def start_and_gradients(shape, steps=4):
    start, *grads = torch.randn(1 + steps, *shape, generator=torch.Generator().manual_seed(0))
    return start, grads


def moved_by(step, start, grads):
    weight = start.clone()
    for grad in grads:
        step(weight, grad.clone())
    return weight - start


def moved_by_torch(kind, start, grads, **options):
    weight = torch.nn.Parameter(start.clone())
    optimizer = kind([weight], lr=JOB.learning_rate, weight_decay=WEIGHT_DECAY, **options)
    for grad in grads:
        weight.grad = grad.clone()
        optimizer.step()
    return weight.detach() - start


def distance(one, other):
    return ((one - other).norm() / other.norm()).item()


@pytest.mark.parametrize("shape", SHAPES)
def test_muon_is_torchs_but_for_its_bf16_iteration(shape):
    start, grads = start_and_gradients(shape)
    theirs = moved_by_torch(torch.optim.Muon, start, grads, adjust_lr_fn="match_rms_adamw")
    assert distance(moved_by(Muon(JOB, torch.nn.Parameter(start), 1), start, grads), theirs) < 0.02


def moved_by_the_papers_galore(start, grads):
    """Follow algorithm 2 of arXiv 2403.03507, at a scale of 1, with AdamW's decay."""

    def flip(matrix):
        return matrix.T if start.shape[0] >= start.shape[1] else matrix

    weight, grads = flip(start).double(), [flip(grad).double() for grad in grads]
    basis = torch.linalg.svd(grads[0]).U[:, : len(weight) // 4]
    decay = 1 - JOB.learning_rate * WEIGHT_DECAY
    mean = square = 0
    for step, grad in enumerate(grads, start=1):
        low = basis.T @ grad
        mean, square = 0.9 * mean + 0.1 * low, 0.95 * square + 0.05 * low**2
        update = mean / (1 - 0.9**step) / ((square / (1 - 0.95**step)).sqrt() + JOB.adam_eps)
        weight = weight * decay - JOB.learning_rate * basis @ update
    return flip(weight).float() - start


@pytest.mark.parametrize(
    ("optimizer", "shape", "tolerance"),
    [*(("galore", shape, 1e-3) for shape in SHAPES), ("galore8bit", (128, 256), 0.05)],
)
def test_galore_is_the_papers(optimizer, shape, tolerance):
    start, grads = start_and_gradients(shape)
    ours = moved_by(galore.GaLore(JOB, Recipe(optimizer=optimizer), 1), start, grads)
    theirs = moved_by_the_papers_galore(start, grads)
    assert tolerance / 1000 < distance(ours, theirs) + 1e-6 < tolerance


def test_galores_matrices_take_turns_to_renew_their_basis(monkeypatch):
    renew = Mock(wraps=galore._leading_directions)
    monkeypatch.setattr(galore, "_leading_directions", renew)
    optimizer = galore.GaLore(JOB, Recipe(optimizer="galore"), 1, phase=0.75)
    weight = torch.zeros(4, 8)
    renewing_steps = []
    for step in range(GALORE_STEPS_PER_BASIS + 60):
        renew.reset_mock()
        optimizer(weight, torch.randn(4, 8))
        renewing_steps += [step] * renew.call_count
    assert renewing_steps == [0, 50, 250]


@pytest.mark.parametrize(
    "make",
    [
        lambda start, count: Muon(JOB, start, count),
        lambda _, count: galore.GaLore(JOB, Recipe(), count),
    ],
)
def test_stacked_experts_are_each_a_matrix_of_their_own(make):
    start, grads = start_and_gradients((3 * 16, 40))
    apart = [
        moved_by(make(start[rows], 1), start[rows], [grad[rows] for grad in grads])
        for rows in torch.arange(48).split(16)
    ]
    assert distance(moved_by(make(start, 3), start, grads), torch.cat(apart)) < 1e-3


def test_8_bit_adamw_of_one_tensor_is_torchaos():
    from torchao.optim import AdamW8bit

    start, grads = start_and_gradients((256, 256))
    with torch.compiler.set_stance("force_eager"):
        theirs = moved_by_torch(AdamW8bit, start, grads, betas=(0.9, 0.95))
    ours = moved_by(SingleTensorAdamW(JOB, Recipe(optimizer="adamw8bit")), start, grads)
    assert torch.equal(ours, theirs)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("optimizer", "fields"),
    [
        *(("muon", {"zero": zero}) for zero in range(4)),
        *(("galore", {"zero": zero}) for zero in range(2)),
        ("muon", {"zero": 3, "ep": 2}),
        ("muon", {"zero": 3, "micro_batch": 4, "optimizer_in_backward": True}),
        ("galore", {"zero": 1, "ep": 2}),
        ("galore", {"pp": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("model", [QWEN, DEEPSEEK], ids=["dense", "experts"])
def test_a_layout_equals_one_process(ranks, model, optimizer, fields):
    job = {"grad_clip": None} if "optimizer_in_backward" in fields else {}
    problem = parity_problem(model, 2, **job)
    fields = {"optimizer": optimizer, **fields, "ep": fields.get("ep", 1) if model.experts else 1}
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, fields))


@pytest.mark.parametrize(
    "optimizer", ["galore", pytest.param("galore8bit", marks=pytest.mark.heavy), "muon"]
)
def test_it_learns_real_text_and_not_as_adamw_does(ranks, optimizer):
    problem = make_problem(devices=1, learning_rate=1e-2)

    def losses(name):
        outcome = ranks.train(make_run(problem, steps=20, micro_batch=8, optimizer=name))
        return [step.loss for step in outcome.steps]

    ours, adamws = losses(optimizer), losses("adamw")
    assert ours[-1] < ours[0] - 1
    assert ours != pytest.approx(adamws, abs=1e-3)
