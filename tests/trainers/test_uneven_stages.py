"""The trainer gives each stage the layers that a recipe states, and recomputes as many."""

from dataclasses import asdict, replace

import pytest
import torch

from autotune.priors.proxies.step_time import StageProjection
from autotune.rules.proxies import slices_of
from autotune.schema.errors import BadInput
from autotune.trainers.group import fake_process_group
from autotune.trainers.model import Layer
from autotune.trainers.recompute import RecomputedLayer
from autotune.trainers.training import Training
from support.parity import assert_trains_as_one_process, legal_recipe, parity_problem
from support.problems import DEEP_MODELS, LLAMA, make_run
from support.proxies import slice_of

heavy, exhaustive = pytest.mark.heavy, pytest.mark.exhaustive

INTERLEAVED = {"pp": 2, "vpp": 2, "pp_schedule": "interleaved"}
SIX_LAYERS = replace(LLAMA, layers=6)


def case(model, devices, *marks, **fields):
    name = "-".join([model, *(f"{field}={value}" for field, value in fields.items())])
    return pytest.param(DEEP_MODELS[model], devices, fields, marks=marks, id=name)


@pytest.mark.parametrize(
    ("model", "devices", "fields"),
    [
        case("olmo", 2, pp=2, stage_layers="1/3", recompute="full", stage_recompute="0/2"),
        case("deep-gpt2", 2, heavy, pp=2, stage_layers="0/3", pp_schedule="gpipe"),
        case("deepseek", 4, heavy, pp=2, ep=2, zero=3, stage_layers="4/0"),
        case("olmo", 4, heavy, pp=4, stage_layers="0/3/1/0", pp_schedule="zero_bubble"),
        case(
            "gpt-oss",
            4,
            heavy,
            **INTERLEAVED,
            tp=2,
            sequence_parallel=True,
            stage_layers="0/3/1/1",
            recompute="selective",
            stage_recompute="0/2/0/1",
        ),
        case("olmo", 4, heavy, exhaustive, pp=2, cp=2, precision="bf16", stage_layers="0/4"),
        case("deepseek", 4, heavy, exhaustive, pp=2, ep=2, zero=1, stage_layers="0/4"),
        case("deep-gpt2", 4, heavy, exhaustive, pp=2, tp=2, fused_loss=True, stage_layers="3/0"),
        case("olmo", 2, heavy, exhaustive, pp=2, recompute="mlp", stage_recompute="1/0"),
    ],
)
def test_uneven_stages_train_as_one_process(ranks, model, devices, fields):
    problem = parity_problem(model, devices)
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, fields))


@pytest.mark.parametrize(
    ("stage", "held", "recomputed"),
    [(0, [[], [3]], [[], []]), (1, [[0, 1, 2], [4, 5]], [[0, 1], [4]])],
)
def test_a_rank_holds_and_recomputes_the_stated_layers(stage, held, recomputed):
    problem = parity_problem(SIX_LAYERS, 2)
    stages = {"stage_layers": "0/3/1/2", "recompute": "full", "stage_recompute": "0/2/0/1"}
    run = make_run(problem, **asdict(legal_recipe(problem, INTERLEAVED | stages)))

    with fake_process_group(stage, 2):
        chunks = Training(run, torch.device("cpu")).chunks

    assert [[layer.number for layer in chunk.modules_of(Layer)] for chunk in chunks] == held
    wrappers = [chunk.modules_of(RecomputedLayer) for chunk in chunks]
    assert [[wrapper.layer.number for wrapper in chunk] for chunk in wrappers] == recomputed


@heavy
def test_slices_are_added_up_by_each_stages_layers_and_recompute(ranks):
    problem = parity_problem(SIX_LAYERS, 2)
    stages = {"pp": 2, "stage_layers": "5/1", "recompute": "full", "stage_recompute": "2/0"}
    recipe = legal_recipe(problem, stages)
    runs = [make_run(problem, **asdict(sliced)) for sliced in slices_of(problem, recipe)]

    slices = [slice_of(ranks, run) for run in runs]

    assert [[kind.recomputed for kind in one.layers] for one in slices] == [[True], [False]]
    shorter = replace(recipe, stage_layers="4/2")
    first_stages = [StageProjection(problem, one, slices).of_stage(0) for one in (recipe, shorter)]
    [plain_layer] = slices[1].layers.values()
    assert first_stages[0]["trained"] - first_stages[1]["trained"] == plain_layer.trained
    assert first_stages[0]["passes"] > first_stages[1]["passes"]


def test_a_middle_chunk_without_layers_is_refused():
    with pytest.raises(BadInput, match="only the first chunk and the last may have no layer"):
        legal_recipe(parity_problem(SIX_LAYERS, 2), INTERLEAVED | {"stage_layers": "2/0/2/2"})
