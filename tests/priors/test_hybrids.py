"""Hybrids, sparse attention and multi-token prediction, from their settings to their estimates."""

import pytest

from autotune.frameworks.legality import legal_values
from autotune.inputs.config import kernel_packages
from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.run_table import read_run_table
from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.pipeline import stage_at
from autotune.priors.shapes import similar_shapes
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Recipe
from support.requests import explained, request_of, step_s

MEGATRON = "cluster=b200 cluster.devices=64 framework=megatron"
MAMBA = f"model=nemotron-h-56b {MEGATRON} model.layer_pattern=MMMM"


def problem_of(words):
    return request_of(words).problem


def peak_bytes(words):
    return explained(words).estimate.prediction.peak_bytes


@pytest.mark.parametrize("pattern", ["-M*-", "*M", "M"])
def test_a_pattern_survives_the_command_line_and_gives_the_depth(pattern):
    model = problem_of(f"{MAMBA} model.layer_pattern={pattern}").model
    assert (model.layer_pattern, model.layers) == (pattern, len(pattern))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.layer_pattern=MX", "Choose from: M"),
        ("model.layers=3", "has 4 letters, and model.layers=3"),
        ("model.layer_pattern=ME", "model.experts=0"),
        ("model.layer_pattern=MD", "model.delta_key_heads.* must be set"),
        ("model.mamba_groups=7", "must divide model.mamba_heads=256"),
        ("model.mtp_layers=1", "needs attention"),
        ("model.layer_pattern=* model.index_topk=8", "model.index_heads"),
        ("model.moe_latent=64", "needs model.experts"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused(words, message):
    with pytest.raises(BadInput, match=message):
        problem_of(f"{MAMBA} {words}")


def test_a_scan_limits_tp_and_cp_and_unused_heads_do_not():
    def legal(words, field, **earlier):
        return legal_values(problem_of(words), field, earlier).values

    assert legal(f"{MAMBA} model.heads=3 model.kv_heads=3", "tp") == (1, 2, 4, 8)
    assert legal(f"{MAMBA} model.mamba_groups=2", "tp") == (1, 2)
    assert legal(f"{MAMBA} model.mamba_heads=16", "cp", tp=2) == (1, 2, 4, 8)
    assert legal(f"model=qwen3.5-27b {MEGATRON}", "cp", tp=4) == (1, 2, 4)
    assert legal(f"{MAMBA} model.layer_pattern=C-", "cp", tp=1) == (1,)


def test_a_scan_takes_linear_time_and_sparse_attention_beats_dense_on_long_sequences():
    def growth(words):
        words += " job.global_batch=2048"  # so that what a step does once hardly counts
        short, long = (step_s(f"{words} job.seq_len={tokens}") for tokens in (16384, 131072))
        return long / short

    assert growth(MAMBA) == pytest.approx(8, rel=0.1)
    sparse = f"model=deepseek-v3.2 {MEGATRON} model.layers=4"
    assert 8 < growth(sparse) < growth(f"{sparse} model.index_topk=null") / 1.5


def test_each_depth_of_mtp_adds_a_layer_and_a_loss_to_the_last_stage():
    words = f"model=llama3-8b {MEGATRON} model.layers=4"
    plain, deeper = (problem_of(f"{words} model.mtp_layers={depth}").model for depth in (0, 2))
    layer, hidden = plain.stack.layers[0], plain.hidden
    added = layer.parameters + 2 * hidden**2 + 3 * hidden
    assert deeper.parameters == plain.parameters + 2 * added

    layouts = Layouts(problem_of(f"{words} model.mtp_layers=2"), Recipes.of([Recipe(pp=2)]))
    held = [[holding.layers for holding in stage_at(layouts, index).holdings] for index in (0, 1)]
    assert held == [[2, 0], [2, 2]]
    # Two plain layers have no logits of their own.
    for figure in (step_s, peak_bytes):
        assert figure(f"{words} model.mtp_layers=2") > 1.2 * figure(f"{words} model.layers=6")


@pytest.mark.parametrize("words", [MAMBA, f"model=qwen3.5-35b-a3b {MEGATRON}"])
def test_other_shapes_keep_the_pattern(words):
    model = problem_of(f"{words} model.vocab=131000").model
    shapes = {(shape.layer_pattern, shape.layers) for shape in similar_shapes(model)}
    assert shapes == {(model.layer_pattern, model.layers)}


def test_a_reduced_hybrid_has_every_kind_of_layer():
    words = f"model=qwen3.5-35b-a3b {MEGATRON} model.reduced=true"
    assert problem_of(words).model.layer_pattern == "DE*EDE*E"


def test_a_run_table_takes_a_pattern_also_in_megatrons_spelling(tmp_path):
    path = tmp_path / "runs.csv"
    sizes = "1024,16,4096,false,32000,1024,8,h100,8"
    path.write_text(
        "layer_pattern,hidden,heads,ffn_hidden,gated_mlp,vocab,seq_len,global_batch,device,devices\n"
        f"'-M*-,{sizes}\nM-|M*/*-/*-,{sizes}\n"
    )
    first, second = (row.problem.model for row in read_run_table(path, find_presets())[1])
    assert (first.layer_pattern, first.mamba_heads, first.norm) == ("-M*-", 32, "rmsnorm")
    assert (second.layer_pattern, second.mtp_layers) == ("M-M*", 2)


def test_a_note_says_which_kernels_the_estimate_counts_on(monkeypatch):
    def notes(words):
        return " ".join(request_of(f"model=qwen3.5-27b {words}").notes)

    assert "assumes the fused kernels of flash-linear" in notes("cluster=h100")
    assert "The estimate is for that fallback" in notes("cluster=cpu")
    assert "kernels" not in notes(MEGATRON)

    problem = problem_of("model=nemotron3-nano cluster=h100")
    monkeypatch.setattr(kernel_packages, "find_spec", lambda package: None)
    [note] = kernel_packages.kernel_package_notes(problem, is_this_machine=True)
    assert note.startswith("This Python lacks mamba-ssm")
    monkeypatch.setattr(kernel_packages, "find_spec", lambda package: object())
    assert not list(kernel_packages.kernel_package_notes(problem, is_this_machine=True))
