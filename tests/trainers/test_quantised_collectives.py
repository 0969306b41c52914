"""ZeRO++ has DeepSpeed's arithmetic, sends what the prior says, and shows the gate its rounding."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from autotune.frameworks.legality import completed
from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.pipeline import heaviest_candidates
from autotune.priors.time.zeropp import BYTES_PER_GATHERED_WEIGHT, ZeroPlusPlus
from autotune.schema.zeropp import weight_block
from autotune.trainers.parallel.block_codes import Shard, pack, rounded, unpack
from support import zeropp
from support.fake_cuda import FakeGpu
from support.problems import GPT2, GPT_OSS, LLAMA, make_problem, make_run
from support.proxies import slice_of, trace_of

exhaustive = pytest.mark.exhaustive

INT8 = {"zero": 3, "collective_dtype": "int8", "micro_batch": 2}
WIDE = replace(LLAMA, hidden=256, head_dim=32, ffn_hidden=512, vocab=512)
ONE_LAYER = replace(GPT2, layers=1)
GATE = "autotune.trainers.gate.learn"


def two_nodes(model=LLAMA, **job):
    return replace(make_problem(model, devices=4, devices_per_node=2, **job), emulate=True)


@pytest.mark.parametrize("elements", [8, 7992, 8008, 8 * 1009, 4096 * 64, 6144 * 16])
def test_weights_have_deepspeeds_blocks(elements):
    assert weight_block(elements) == elements // zeropp.deepspeed_weight_groups(elements)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_message_holds_deepspeeds_rounding_and_leaves_vectors_alone(bits):
    vector, matrix, short = (zeropp.values_of(0, (3, size)) for size in (5, 40, 13))
    matrix[1, :10] = 0
    shards = [Shard(5, None), Shard(40, 10), Shard(13, 6)]
    message = pack(shards, map(torch.from_numpy, (vector, matrix, short)), bits)
    assert message.shape == (3, 5 * 4 + (40 + 18) * bits // 8 + (4 + 3) * 4)
    arrived = [values.numpy() for values in unpack(shards, message, bits, torch.float32)]
    np.testing.assert_array_equal(arrived[0], vector)
    np.testing.assert_array_equal(arrived[1], zeropp.sent_in_groups(matrix, 12, bits))
    padded = np.pad(short, ((0, 0), (0, 5)))
    np.testing.assert_array_equal(arrived[2], zeropp.sent_in_groups(padded, 9, bits)[:, :13])


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 7e4])
def test_what_fp16_cannot_hold_spoils_its_own_block_only(value):
    arrived = rounded(torch.tensor([[1.0, value, -2.0, 1.0]]), block=2, bits=4)[0]
    assert not arrived[1].isfinite()
    assert arrived[2:].tolist() == [-2, 1]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("nodes", "local"), [(2, 2), (2, 1), (1, 2), pytest.param(3, 2, marks=exhaustive)]
)
def test_real_ranks_gather_and_reduce_as_deepspeed_does_bit_for_bit(ranks, nodes, local):
    count = nodes * local
    run = make_run(make_problem(devices=count, devices_per_node=local), **INT8, precision="fp16")
    events = ranks.events(run, "support.zeropp.exchanges_known_values")
    [(weights, gradients)] = events[-1]
    matrix = zeropp.gathered(zeropp.values_of(99, zeropp.MATRIX), count)
    np.testing.assert_array_equal(weights[zeropp.MATRIX], matrix)
    np.testing.assert_array_equal(weights[zeropp.BIAS], zeropp.values_of(99, zeropp.BIAS))
    np.testing.assert_allclose(weights[zeropp.ODD], zeropp.values_of(99, zeropp.ODD), atol=0.03)
    for shape, gradient in gradients.items():
        by_rank = np.stack([zeropp.values_of(rank, shape) for rank in range(count)])
        if shape == zeropp.MATRIX and nodes > 1:
            np.testing.assert_array_equal(gradient, zeropp.reduced(np.split(by_rank, nodes)))
            assert 0.05 < np.std(gradient - by_rank.mean(0)) / np.std(gradient) < 0.2
        else:
            np.testing.assert_allclose(gradient, by_rank.mean(0), atol=1e-6)


@pytest.mark.heavy
@pytest.mark.parametrize("size", [1e-10, 1e6])
def test_a_bf16_run_keeps_the_gradients_that_fp16_cannot_hold(ranks, size):
    run = make_run(two_nodes(), **INT8, precision="bf16")
    entry = "tiny" if size < 1 else "huge"
    [(_, gradients)] = ranks.events(run, f"support.zeropp.exchanges_{entry}_gradients")[-1]
    exact = np.mean([zeropp.values_of(rank, zeropp.MATRIX) for rank in range(4)], axis=0)
    assert 0.05 < np.std(gradients[zeropp.MATRIX] / size - exact) / np.std(exact) < 0.2


def test_the_smallest_values_of_bf16_arrive_as_zeros():
    assert rounded(torch.tensor([[1e-38, 0.0]]), 2, 4, torch.bfloat16).tolist() == [[0, 0]]


@pytest.mark.heavy
def test_on_one_node_real_ranks_send_half_the_weights_and_whole_gradients(ranks):
    problem = replace(make_problem(WIDE, devices=2), emulate=True)
    run = make_run(problem, **INT8, precision="bf16", grad_dtype="bf16")
    [sent] = ranks.events(run, "support.zeropp.counts_bytes")[0]
    plain_run = replace(run, recipe=replace(run.recipe, collective_dtype=None))
    [plain] = ranks.events(plain_run, "support.zeropp.counts_bytes")[0]
    assert sent["all_gather"] == pytest.approx(plain["all_gather"] / 2, rel=0.003)
    # Each of two micro-batches sends half of the gradients, in two bytes.
    assert sent["reduce_scatter"] == plain["reduce_scatter"] == 2 * WIDE.parameters
    assert sent.total() == pytest.approx(0.67 * plain.total(), rel=0.01)


@pytest.mark.heavy
def test_real_ranks_send_the_bytes_that_the_prior_counts(ranks):
    problem = two_nodes(WIDE)
    run = make_run(problem, **INT8, precision="bf16", grad_dtype="bf16")
    plain_run = replace(run, recipe=replace(run.recipe, collective_dtype=None))
    plain, sent = (ranks.events(r, "support.zeropp.counts_bytes")[0][0] for r in (plain_run, run))
    [stage] = heaviest_candidates(Layouts(problem, Recipes.of([run.recipe])))
    prior = ZeroPlusPlus(stage)
    # The prior leaves out that norms stay in 16 bits, and that blocks are under 8000 here.
    gathered_bytes = plain["all_gather"] * BYTES_PER_GATHERED_WEIGHT / 2
    assert sent["all_gather"] == pytest.approx(gathered_bytes, rel=0.002)
    assert sent["all_to_all"] == sum(prior.hop_bytes) / 2
    assert sent["reduce_scatter"] == (WIDE.parameters - prior.quantised_gradients) * 2 * 3 / 4
    assert plain["reduce_scatter"] == WIDE.parameters * 2 * 3 / 4
    assert sent.total() < 0.42 * plain.total()


def figures(ranks, run, *entry):
    outcome = ranks.train(run, *entry)
    assert outcome.status == "ok", outcome.traceback or outcome.message
    return outcome, np.array([(step.loss, step.grad_norm) for step in outcome.steps])


@pytest.mark.heavy
@pytest.mark.parametrize("nodes", [1, 2])
def test_the_gates_one_device_trains_as_the_real_ranks_do(ranks, nodes):
    # They are imported only here, so that torch alone can collect this folder.
    from autotune.tuning.gate_runs import gate_runs
    from support.requests import request_of

    request = request_of(
        f"model=tiny cluster=cpu cluster.devices={2 * nodes} cluster.devices_per_node=2 "
        "gate.steps=4 gate.tokens=64"
    )
    lossy, reference, *_ = gate_runs(request, ONE_LAYER, completed(request.problem, INT8))
    real = replace(
        lossy,
        problem=replace(lossy.problem, cluster=request.problem.cluster),
        recipe=replace(lossy.recipe, zero=3, shard_group=None),
    )
    _, on_ranks = figures(ranks, real)
    outcome, in_the_gate = figures(ranks, lossy, GATE)
    _, unrounded = figures(ranks, reference, GATE)
    assert abs(in_the_gate - on_ranks).max() < 1e-5 < 1e-3 < abs(unrounded - on_ranks).max()
    # Rounded weights barely turn the gradient, and 4 bits do.
    low, high = (3, 15) if nodes == 2 else (0.1, 3)
    assert all(low < probe.angle_degrees < high for probe in outcome.probes)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("problem", "fields"),
    [
        (two_nodes(GPT2), {"secondary_shard_group": 2, "recompute": "full", "micro_batch": 1}),
        (two_nodes(), {"precision": "fp16", "grad_dtype": "fp16", "cp": 2}),
        pytest.param(two_nodes(adapter="lora"), {"precision": "bf16"}, marks=exhaustive),
        pytest.param(
            two_nodes(replace(GPT_OSS, layers=1), grad_clip=None),
            {"optimizer_in_backward": True},
            marks=exhaustive,
        ),
    ],
    ids=["hpz", "fp16-cp", "lora", "experts"],
)
def test_it_stays_close_to_plain_training_beside_other_techniques(ranks, problem, fields):
    run = make_run(problem, steps=3, **INT8 | fields)
    _, lossy = figures(ranks, run)
    _, plain = figures(ranks, replace(run, recipe=replace(run.recipe, collective_dtype=None)))
    assert (lossy != plain).any()
    np.testing.assert_allclose(lossy[:, 0], plain[:, 0], atol=0.01)
    np.testing.assert_allclose(lossy[:, 1], plain[:, 1], rtol=0.05)


@pytest.mark.heavy
def test_a_trace_and_a_slice_see_its_collectives_and_its_memory(ranks):
    run = make_run(two_nodes(WIDE), steps=3, **INT8 | {"cp": 2, "micro_batch": 4})
    real, _ = figures(ranks, run)
    traced_bytes = trace_of(ranks, run).fullest.peak_bytes
    assert traced_bytes == pytest.approx(real.figures.peak_bytes, rel=0.01)
    [layer] = slice_of(ranks, run).layers.values()
    hops = [c for c in layer.passes[0].collectives if (c.purpose, c.kind) == ("dp", "all_to_all")]
    assert [(hop.ranks, hop.stride) for hop in hops] == [(2, 1), (2, 2)]
    assert hops[0].size_bytes == 2 * hops[1].size_bytes


@pytest.mark.heavy
def test_two_nodes_of_gpus_take_a_step():
    from support.requests import request_of

    problem = request_of("model=tiny cluster=h100 cluster.devices=16 job.global_batch=32").problem
    problem = replace(problem, model=WIDE, job=replace(problem.job, seq_len=64))
    recipe = completed(problem, INT8 | {"secondary_shard_group": 8}, checked=True)
    with closing(FakeGpu("h100")) as gpu:
        record = gpu.run(make_run(problem, **vars(recipe)), rank=9, steps=1)
    assert record.failure is None, record.failure.traceback
    assert (len(record.steps), record.host_operators) == (1, set())
    assert "c10d.alltoall_base_.default" in record.operators
