"""A plug-in's own optimizer steps gradients, and the zeroth-order example does without them."""

import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.schema.errors import BadInput
from autotune.schema.plugin import Plugin
from autotune.schema.run import Failure, Probe, Rank, Step
from autotune.trainers.data import local_batch, tokenize
from autotune.trainers.full import train
from autotune.trainers.gate import learn
from autotune.trainers.model import Decoder
from autotune.trainers.weights import materialize
from support.fake_cuda import FakeGpu
from support.problems import DEEPSEEK, GPT2, LLAMA, make_problem, make_run

EXAMPLE = Path(__file__).parents[2] / "examples/techniques/zeroth_order.py"
ZEROTH_ORDER = Plugin(name="zeroth_order", path=str(EXAMPLE), source=EXAMPLE.read_text())
MOMENTUM = Plugin(
    name="momentum",
    path="momentum.py",
    source="""
from autotune.schema.technique import Cost, Technique

class Momentum(Technique):
    name, lossy = "momentum", True

    def cost(self, problem):
        return Cost(optimizer_bytes_per_weight=4)

    def optimizer(self, model, run):
        import torch

        return torch.optim.SGD(model.parameters(), run.problem.job.learning_rate, momentum=0.9)
""",
)
WIDE = replace(GPT2, layers=8, hidden=256, head_dim=32, ffn_hidden=1024)
SMALL = replace(WIDE, layers=2)
EPSILON = 1e-3
BF16 = {"precision": "bf16", "master_weights": False, "grad_dtype": "bf16"}


def run_of(plugin, model=LLAMA, *, devices=1, steps=4, job=None, **recipe):
    problem = replace(make_problem(model, devices=devices, **job or {}), plugins=(plugin,))
    return make_run(problem, steps=steps, technique=plugin.name, **{"micro_batch": 4, **recipe})


def steps_of(ranks, run):
    outcome = ranks.train(run)
    assert outcome.status == "ok", outcome.traceback or outcome.message
    return outcome.steps


def plain_model(run):
    """Return a plain decoder, and a function that gives its loss on a step's whole batch."""
    job, model = run.problem.job, run.problem.model
    with torch.device("meta"):
        decoder = Decoder(model)
    materialize(decoder, torch.device("cpu"), job.seed)
    tokens = tokenize(run.text, model.vocab)

    def loss_at(step):
        rows = local_batch(tokens, job, step, dp_rank=0, dp=1)
        return decoder(rows[:, :-1], rows[:, 1:])

    return decoder, loss_at


@torch.no_grad()
def plain_mezo_losses(run):
    """Return the losses of MeZO with a stored direction, whole weights and no streaming."""
    decoder, loss_at = plain_model(run)
    job, weights, losses = run.problem.job, dict(decoder.named_parameters()), []
    for step in range(1, run.steps + 1):
        start = {name: weight.clone() for name, weight in weights.items()}
        direction = {}
        for name, weight in weights.items():
            seed = zlib.crc32(f"{(job.seed, step)} {name}".encode())
            direction[name] = torch.randn(
                weight.shape, generator=torch.Generator().manual_seed(seed)
            )
        both = []
        for nudge in (EPSILON, -EPSILON):
            for name, weight in weights.items():
                weight.copy_(start[name] + nudge * direction[name])
            both.append(loss_at(step).item())
        slope = (both[0] - both[1]) / (2 * EPSILON)
        for name, weight in weights.items():
            weight.copy_(start[name] - job.learning_rate * slope * direction[name])
        losses.append(sum(both) / 2)
    return losses


@pytest.mark.parametrize(
    ("model", "devices", "fields"),
    [
        (LLAMA, 1, {}),
        pytest.param(GPT2, 2, {"zero": 0}, marks=pytest.mark.heavy),
        (GPT2, 2, {"zero": 3, "recompute": "full"}),
        pytest.param(replace(DEEPSEEK, layers=2), 2, {"zero": 2}, marks=pytest.mark.heavy),
    ],
)
def test_an_own_optimizer_steps_the_whole_batch_s_clipped_gradients(ranks, model, devices, fields):
    job = {"learning_rate": 0.3, "grad_clip": 0.5, "expert_imbalance": None}
    run = run_of(MOMENTUM, model, devices=devices, job=job, **fields)
    decoder, loss_at = plain_model(run)
    optimizer = torch.optim.SGD(decoder.parameters(), 0.3, momentum=0.9)
    for step in steps_of(ranks, run):
        loss = loss_at(step.number)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(decoder.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.5
        assert (step.loss, step.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


@pytest.mark.parametrize(
    ("plugin", "fields"),
    [
        (MOMENTUM, {"zero": 1}),
        (MOMENTUM, {"tp": 2}),
        (MOMENTUM, {"optimizer": "muon"}),
        (ZEROTH_ORDER, {"zero": 3}),
        (ZEROTH_ORDER, {"recompute": "full"}),
        (ZEROTH_ORDER, {"master_weights": True, "precision": "bf16"}),
    ],
)
def test_a_layout_that_an_own_optimizer_cannot_have_is_refused(plugin, fields):
    with pytest.raises(BadInput, match=f"recipe.{next(iter(fields))}=.*technique={plugin.name}"):
        next(train(run_of(plugin, devices=2, **fields), Rank(index=0, device_index=0)))


@pytest.mark.parametrize(("model", "devices"), [(replace(LLAMA, layers=4), 1), (GPT2, 2)])
def test_zeroth_order_follows_plain_mezo(ranks, model, devices):
    run = run_of(ZEROTH_ORDER, model, devices=devices, job={"learning_rate": 0.01}, micro_batch=2)
    steps = steps_of(ranks, run)
    assert [step.loss for step in steps] == pytest.approx(plain_mezo_losses(run), abs=1e-4)
    assert [step.grad_norm for step in steps] == [None] * run.steps


def test_zeroth_order_holds_three_layers_as_the_prior_says(ranks):
    run = run_of(ZEROTH_ORDER, WIDE, steps=3, micro_batch=8, **BF16)
    last = steps_of(ranks, run)[-1]
    predicted = estimate_recipes(run.problem, Recipes.of([run.recipe]))
    layer_bytes = 2 * WIDE.stack.layers[0].parameters
    assert (
        last.host_bytes
        == WIDE.layers * layer_bytes
        == pytest.approx(predicted.host_bytes[0], rel=1e-3)
    )
    assert 3 * layer_bytes < last.peak_bytes < 4 * layer_bytes
    assert last.peak_bytes == pytest.approx(predicted.allocated_bytes[0], rel=0.1)


def test_layers_that_the_host_cannot_hold_are_out_of_memory(ranks):
    run = run_of(ZEROTH_ORDER, WIDE)
    cluster = replace(run.problem.cluster, host_memory_bytes=2**22)
    outcome = ranks.train(replace(run, problem=replace(run.problem, cluster=cluster)))
    assert outcome.status == "oom"
    assert "cluster.host_memory" in outcome.message


def test_a_step_without_backward_needs_an_optimizer_that_calls_for_the_loss(ranks):
    source = ZEROTH_ORDER.source.replace("def optimizer(", "def unused(")
    outcome = ranks.train(run_of(replace(ZEROTH_ORDER, source=source)))
    assert "step(closure)" in outcome.message


@pytest.mark.heavy
def test_zeroth_order_learns_in_the_gate(ranks):
    model = replace(LLAMA, layers=1)
    run = run_of(ZEROTH_ORDER, model, steps=300, job={"learning_rate": 2e-3}, micro_batch=8)
    [events] = ranks.events(replace(run, text="abcd" * 2000), f"{learn.__module__}.learn")
    assert not [event for event in events if isinstance(event, Probe | Failure)]
    losses = [event.loss for event in events if isinstance(event, Step)]
    assert max(losses[-10:]) < losses[0] - 1


@pytest.mark.heavy
def test_own_optimizers_run_on_a_fake_gpu():
    gpu = FakeGpu("h100")
    try:
        for plugin, fields in ((MOMENTUM, {"precision": "bf16"}), (ZEROTH_ORDER, BF16)):
            run = run_of(plugin, SMALL, steps=3, job={"platform": "cuda"}, **fields)
            record = gpu.run(run)
            assert record.failure is None, record.failure.traceback
            assert len(record.steps) == 3
    finally:
        gpu.close()
    assert record.steps[-1].host_bytes == 2 * SMALL.layers * SMALL.stack.layers[0].parameters
    # Each pass fetches every tensor, and every step but the first sends each back.
    with torch.device("meta"):
        tensors = len(list(Decoder(SMALL).layers.parameters()))
    assert (record.pinned_copies, record.pageable_copies) == ((3 * 2 * 2 + 2) * tensors, 0)


@pytest.mark.heavy
def test_zeroth_order_streams_experts_beside_a_fused_loss(ranks):
    run = run_of(ZEROTH_ORDER, DEEPSEEK, steps=3, job={"expert_imbalance": None}, fused_loss=True)
    losses = [step.loss for step in steps_of(ranks, run)]
    assert losses == pytest.approx(plain_mezo_losses(run), abs=1e-4)


@pytest.mark.heavy
def test_proxies_follow_an_own_optimizer_but_no_step_without_backward(ranks):
    trace, time_slice = (
        f"autotune.trainers.proxies.{name}" for name in ("trace.trace", "slice.time_slice")
    )
    [[traced]] = ranks.events(run_of(MOMENTUM), trace)
    assert traced.stages[0].peak_bytes > 3 * 4 * LLAMA.parameters
    with pytest.raises(BadInput, match="no backward pass"):
        ranks.events(run_of(ZEROTH_ORDER), trace)
    assert "no backward pass" in ranks.train(run_of(ZEROTH_ORDER), time_slice).message
