"""Each kind of layer is compiled once, however deep the model is.

Torch gives up at a function's ninth graph.
"""

from dataclasses import replace

import pytest
import torch

from autotune.trainers.group import fake_process_group
from autotune.trainers.internals.compiler import graphs_compiled
from autotune.trainers.internals.pipelining import trust_stated_shapes
from autotune.trainers.training import Training
from support.parity import legal_recipe, parity_problem
from support.problems import DEEPSEEK, GPT_OSS, LLAMA, QWEN, make_run

DENSE = replace(LLAMA, layers=10, head_dim=8)
WINDOWED = replace(DENSE, layers=16, sliding_window=5, full_attention_layers=8)
FP8 = {"precision": "fp8", "scaling": "tensorwise"}


@pytest.fixture(autouse=True)
def compile_without_generating_code(monkeypatch):
    """What is compiled anew is decided before any code is generated."""
    real_compile = torch.compile

    def trace_only(function, options, **others):
        return real_compile(function, backend="aot_eager", **others)

    monkeypatch.setattr(torch, "compile", trace_only)
    yield
    torch.compiler.reset()


def train(model, devices=1, job=None, **fields):
    """Return the first rank's losses in two steps, and how many graphs it compiled."""
    problem = replace(parity_problem(model, devices, global_batch=4, **(job or {})), emulate=True)
    run = make_run(problem, **vars(legal_recipe(problem, fields)))
    graphs_before = graphs_compiled()
    with fake_process_group(0, devices):
        training = Training(run, torch.device("cpu"))
        if training.pipeline is not None:
            trust_stated_shapes(training.pipeline.schedule)
        training.materialize()
        losses = [training.step(training.batch(step))[0].item() for step in (1, 2)]
    return losses, graphs_compiled() - graphs_before


@pytest.mark.parametrize(
    "fields",
    [FP8, pytest.param({"recompute": "mlp"}, marks=pytest.mark.heavy)],
    ids=str,
)
def test_ten_layers_share_one_graph_and_train_as_they_do_uncompiled(fields):
    losses, graphs = train(DENSE, compile=True, **fields)
    assert graphs == 1
    assert losses == pytest.approx(train(DENSE, **fields)[0], abs=2e-3)


# Each case has a model, its devices, the job's settings, the recipe's fields and its graphs.
CASES = {
    "context parallel": (DENSE, 2, {}, {"cp": 2, "zero": 3, "recompute": "attention"}, 1),
    "tensor parallel": (replace(QWEN, layers=10), 4, {}, {"tp": 2, "fused_loss": True}, 1),
    "mx, sequence parallel": (
        replace(DENSE, hidden=64, head_dim=16),
        2,
        {},
        {"tp": 2, "sequence_parallel": True, "precision": "mxfp8", "recompute": "selective"},
        1,
    ),
    "recompute beside tp": (DENSE, 2, {}, {"tp": 2, "recompute": "full"}, 1),
    "offload": (DENSE, 1, {}, {"offload": "activations+parameters"}, 1),
    # The first layer is a kind of its own: the frozen embedding needs no gradient from it.
    "adapters": (DENSE, 2, {"adapter": "qlora"}, {"zero": 3, "recompute": "mlp"}, 2),
    # The dense layer, then a sparse layer's attention, shared expert and activation.
    "experts": (replace(DEEPSEEK, layers=11), 2, {}, {"tp": 2, "recompute": "attention"}, 4),
    # Attention with and without a window, and the experts' activation.
    "experts and windows": (replace(GPT_OSS, layers=10), 1, {}, {"recompute": "mlp"}, 3),
    # A rank can hold at most these kinds: windowed or not, quantised or not, recomputed or not.
    "virtual stages": (
        replace(WINDOWED, layers=32, full_attention_layers=16),
        2,
        {},
        {
            "pp": 2,
            "vpp": 4,
            "pp_schedule": "interleaved",
            "recompute": "mlp",
            "recompute_share": 0.5,
            "bf16_last_layers": 16,
            **FP8,
        },
        8,
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize("case", CASES)
def test_a_technique_adds_no_graph_for_each_layer(case):
    model, devices, job, fields, expected_graphs = CASES[case]
    assert train(model, devices, job, compile=True, **fields)[1] == expected_graphs
