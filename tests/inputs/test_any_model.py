"""Models beyond the flat keys: read through transformers, recognised or profiled, and resized."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.inputs.huggingface import reader
from autotune.inputs.huggingface.reader import ask as ask_another_process
from autotune.planning.export import export
from autotune.planning.predict import by_problem
from autotune.priors.account import account_of
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Recipe
from autotune.schema.trainer import FULL_ENTRY
from autotune.search.history import is_same
from autotune.storage.identity import identity_of
from autotune.trainers.profiling.building import build
from autotune.trainers.profiling.resizing import reduced
from support.huggingface import CONFIGS

GRANITE = CONFIGS["llama"] | {"model_type": "granite"}
RECIPE = Recipe(precision="bf16", grad_dtype="fp32", fused_norm=False)
REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OursConfig(LlamaConfig):
    model_type = "ours"

class OursForCausalLM(LlamaForCausalLM):
    config_class = OursConfig
"""


@pytest.fixture
def load(here):
    def load(config, *words):
        (here / "config.json").write_text(json.dumps(config))
        return load_request(["model=config.json", "cluster=h100", "cluster.devices=1", *words])

    return load


def block_names(model):
    return {type(block).__name__ for layer in model.stack.layers for block in layer.blocks}


def their_parameters(model):
    with torch.device("meta"):
        built = build(model.profiled.config, model.profiled.architecture)
    return sum(weight.numel() for weight in built.parameters())


def memory_of(request):
    return account_of(request.problem, RECIPE).fullest.memory_bytes


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model_type", "blocks"),
    [
        ("qwen3_next", {"GatedDeltaNet", "Attention", "Experts"}),
        ("nemotron_h", {"Mamba", "Attention", "Experts", "Mlp"}),
        ("deepseek_v32", {"SparseAttention", "Experts", "Mlp"}),
    ],
)
def test_blocks_with_formulas_are_recognised(load, model_type, blocks):
    request = load(reduced({"model_type": model_type}))
    model = request.problem.model
    assert block_names(model) == {"Norms", *blocks}
    assert model.parameters == their_parameters(model)
    assert not any("no formula" in note for note in request.notes)


@pytest.mark.parametrize(
    ("config", "kind", "task"),
    [
        ({"model_type": "bert"}, "encoder", "mlm"),
        ({"model_type": "vit"}, "vision", "classify"),
        pytest.param({"model_type": "t5"}, "encoder_decoder", "lm", marks=pytest.mark.heavy),
        pytest.param(
            {"_class_name": "DiTTransformer2DModel"},
            "diffusion",
            "denoise",
            marks=pytest.mark.heavy,
        ),
    ],
)
def test_other_stacks_are_profiled_and_labelled(load, config, kind, task):
    request = load(config)
    model = request.problem.model
    assert (model.kind, request.problem.job.task) == (kind, task)
    assert model.parameters == their_parameters(model)
    assert any("profiled on fake tensors" in note for note in request.notes)
    assert not model.profiled.failure


@pytest.mark.parametrize(
    ("model_type", "auto_class"),
    [("bert", "AutoModelForSequenceClassification"), ("vit", "AutoModelForImageClassification")],
)
def test_a_classifier_has_its_own_class_s_parameters(load, model_type, auto_class):
    problem = load({"model_type": model_type}, "job.task=classify", "job.labels=7").problem
    config = transformers.AutoConfig.for_model(model_type, num_labels=7)
    with torch.device("meta"):
        theirs = getattr(transformers, auto_class).from_config(config)
    assert problem.workload.stack.parameters == theirs.num_parameters()


def test_an_export_says_what_its_files_leave_out_of_the_model(load, here):
    vision = reduced({"model_type": "qwen3_vl"})
    frozen = export(load(vision, "job.image_tokens=64", "job.freeze_vision=true"), "deepspeed")
    assert any("Freeze the vision tower" in change for change in frozen.launch.changes)
    assert any("language model alone" in line for line in export(load(vision), "megatron").warnings)

    resized = export(load(GRANITE, "model.layers=5", "job.task=classify", "job.labels=7"))
    assert json.loads(resized.files["config.json"])["num_hidden_layers"] == 5
    assert any("num_labels=7" in change for change in resized.launch.changes)
    with pytest.raises(BadInput, match=r"model\.architecture=GraniteForCausalLM in the built-in"):
        export(load(GRANITE), "native")


def test_an_export_to_megatron_has_no_notes_on_transformers_which_cannot_take_mtp(here):
    words = ["model=nemotron3-nano", "model.reduced=true", "cluster=h100", "cluster.devices=1"]
    assert "transformers" in " ".join(load_request(words).notes)
    assert "transformers" not in " ".join(export(load_request(words), "megatron").notes)
    with_mtp = load_request([*words, "model.mtp_layers=1"])
    assert with_mtp.problem.framework.name == "megatron"
    with pytest.raises(BadInput, match="cannot express multi-token prediction"):
        export(with_mtp, "transformers")


@pytest.mark.heavy
def test_a_config_with_an_infinity_is_read_as_transformers_saves_it(load, here):
    config = reduced({"model_type": "mamba2"})
    assert config["time_step_limit"][1] == float("inf")
    transformers.Mamba2Config(**config).save_pretrained(here / "saved")
    tagged = json.loads((here / "saved/config.json").read_text())
    assert load(tagged).problem.model.parameters == load(config).problem.model.parameters


def test_a_class_without_checkpointing_is_not_told_to_checkpoint(load):
    config = {"model_type": "openai-gpt", "n_layer": 2}
    with pytest.raises(BadInput, match="has no checkpointing"):
        export(load(config, "recipe.recompute=full"))


def test_a_profile_has_the_textbook_flops_of_bert_and_an_image_s_patches(load):
    layer = load({"model_type": "bert"}).problem.model.stack.layers[0]
    assert layer.active_weights == 12 * 768**2
    assert layer.mixing_flops(512) == 4 * 512 * 768
    assert load({"model_type": "vit"}).problem.job.seq_len == 14 * 14 + 1


def test_a_vision_tower_costs_what_the_job_gives_it(load):
    idle, frozen, trained = (
        load(
            reduced({"model_type": "qwen3_vl"}),
            "framework=transformers",
            "job.seq_len=1024",
            *words,
        )
        for words in (
            [],
            ["job.image_tokens=512", "job.freeze_vision=true"],
            ["job.image_tokens=512"],
        )
    )
    tower = trained.problem.workload.stack.tower_layers[0].tower
    assert tower.tokens == 4 * 512  # four patches merge into a token
    assert memory_of(idle) == memory_of(frozen)
    assert memory_of(idle)["weights"] == memory_of(trained)["weights"]
    for category in ("optimizer", "activations"):
        assert memory_of(trained)[category] > 1.2 * memory_of(frozen)[category]
    flops = [request.problem.flops_per_token for request in (idle, frozen, trained)]
    assert flops[2] - flops[0] == pytest.approx(3 * (flops[1] - flops[0]), rel=1e-3)
    assert flops[1] > flops[0]


@pytest.mark.heavy
def test_models_that_differ_only_in_their_towers_are_never_taken_for_each_other(load):
    config = reduced({"model_type": "qwen3_vl"})
    deeper = config | {"vision_config": config["vision_config"] | {"depth": 8}}
    one, other = (load(own, "framework=transformers") for own in (config, deeper))
    rows = [SimpleNamespace(problem=request.problem) for request in (one, other)]
    assert len(by_problem(rows)) == 2
    assert identity_of(one) != identity_of(other)
    assert not is_same(one.problem, other.problem)
    assert not is_same(
        one.problem, load(config, "framework=transformers", "job.image_tokens=8").problem
    )
    assert (
        load(config, "model.norm_eps=0.1").problem.model.parameters == one.problem.model.parameters
    )


def test_sizes_are_changed_in_the_config_and_read_again(load):
    model = load(GRANITE, "model.layers=5", "model.ffn_hidden=96").problem.model
    same = load(GRANITE | {"num_hidden_layers": 5, "intermediate_size": 96}).problem.model
    assert model == same
    assert model.parameters == same.parameters == their_parameters(model)
    small = load(GRANITE, "model.reduced=true").problem.model
    assert (small.layers, small.hidden, small.parameters) == (4, 128, their_parameters(small))
    with pytest.raises(BadInput, match=r"model\.qkv_bias=true cannot be set"):
        load(GRANITE, "model.qkv_bias=true")
    with pytest.raises(BadInput, match=r"sizes change only with its config\.json"):
        _ = replace(model, layers=3).parameters


def test_a_resized_llama_is_the_same_model_in_any_framework_and_keeps_its_profile_in_its_own(load):
    words = ["model.hidden=96", "model.layers=3"]
    native = load(CONFIGS["llama"], *words).problem.model
    own = load(CONFIGS["llama"], *words, "framework=transformers").problem.model
    assert (own, own.head_dim) == (native, 16)
    assert native.profiled is None
    assert own.profiled.parameters == native.parameters


@pytest.mark.heavy
@pytest.mark.parametrize(
    "change", ["model.ffn_hidden=128", "model.hidden=96", "model.reduced=true"]
)
def test_sizes_that_a_config_cannot_take_alone_still_give_the_flat_model(load, change):
    own = load(CONFIGS["gpt2"], change, "framework=transformers").problem.model
    assert own.parameters == load(CONFIGS["gpt2"], change).problem.model.parameters


def test_a_case_may_be_reduced_and_its_preset_cannot_allow_remote_code(here):
    (here / "conf/model").mkdir(parents=True)
    preset = {"layers": 2, "hidden": 64, "heads": 2, "ffn_hidden": 64, "vocab": 256}
    (here / "conf/model/mine.yaml").write_text(json.dumps(preset | {"trust_remote_code": True}))
    cases = {"small": "model.reduced=true", "theirs": "model=mine"}
    (here / "cases.yaml").write_text(
        json.dumps({"model": "tiny", "cluster": "cpu", "cases": cases})
    )
    small, theirs = load_request(["cases.yaml"], config_dir=here / "conf").cases
    assert small.model.hidden == 128
    assert not theirs.model.trust_remote_code


def test_a_saved_config_needs_no_reading_and_another_config_is_another_sweep(
    load, here, monkeypatch
):
    request = load(GRANITE | {"comment": "${oc.env:HOME}"})
    other = load(GRANITE | {"residual_multiplier": 0.5})
    assert request.problem.model == other.problem.model
    assert identity_of(request) != identity_of(other)

    monkeypatch.setattr(reader, "_cached_answer", None)
    config = to_config(request)
    (here / "saved.yaml").write_text(json.dumps(config))
    assert memory_of(load_request(["saved.yaml"])) == memory_of(request)
    config["model"]["profile"] = config["model"]["profile"].replace('"blocks"', '"block"')
    (here / "saved.yaml").write_text(json.dumps(config))
    with pytest.raises(BadInput, match=r"model\.profile is damaged"):
        load_request(["saved.yaml"])


def test_layers_that_do_not_run_are_estimated_from_their_matrices_and_labelled(load, monkeypatch):
    def forward(*_, **__):
        raise NotImplementedError("needs a GPU")

    monkeypatch.setattr(transformers.BertModel, "forward", forward)
    request = load({"model_type": "bert", "num_hidden_layers": 3})
    assert any("(NotImplementedError: needs a GPU), so" in note for note in request.notes)
    assert request.problem.model.stack.layers[0].active_weights == 12 * 768**2
    assert memory_of(request)["activations"] > 0


@pytest.mark.heavy
def test_another_process_reads_a_config_once_for_each_release(load, here, monkeypatch):
    asked = []

    def ask(request):
        asked.append(request)
        return ask_another_process(request) if len(asked) == 1 else {"refusal": "asked again"}

    def read_anew():
        reader._cached_answer.cache_clear()
        return load(GRANITE).problem.model

    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(here / "cache"))
    monkeypatch.setattr(reader, "ask", ask)
    assert read_anew().profile == read_anew().profile
    monkeypatch.setattr("autotune.inputs.machine.cache.installed_version", lambda _: "99")
    with pytest.raises(BadInput, match="asked again"):
        read_anew()
    reader._cached_answer.cache_clear()


@pytest.mark.heavy
def test_remote_code_runs_only_on_the_user_s_own_word(load, here, monkeypatch):
    monkeypatch.setattr(reader, "ask", ask_another_process)
    monkeypatch.setenv("HF_HOME", str(here / "home"))
    marker = here / "ran"
    (here / "ours.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    auto_map = {"AutoConfig": "ours.OursConfig", "AutoModelForCausalLM": "ours.OursForCausalLM"}
    config = CONFIGS["llama"] | {"model_type": "ours", "auto_map": auto_map}
    with pytest.raises(BadInput, match=r"model\.trust_remote_code=true"):
        load(config | {"trust_remote_code": True})
    assert not marker.exists()

    request = load(config, "model.trust_remote_code=true")
    assert marker.exists()
    assert request.problem.model.architecture == "OursForCausalLM"
    (here / "saved.yaml").write_text(json.dumps(to_config(request)))
    assert not load_request(["saved.yaml"]).problem.model.trust_remote_code
    with_a_case = to_config(request) | {"cases": {"a": "model.trust_remote_code=true"}}
    (here / "saved.yaml").write_text(json.dumps(with_a_case))
    with pytest.raises(BadInput, match="a case cannot set it"):
        load_request(["saved.yaml"])
    with pytest.raises(BadInput, match="code of its own reads its config"):
        load_request(["saved.yaml", "model.layers=1"])


def test_a_reader_that_dies_is_reported_with_its_last_words(monkeypatch):
    monkeypatch.setattr(reader, "READER", "no_such_reader")
    refusal = ask_another_process("{}")["refusal"]
    assert refusal.endswith(f"{sys.executable}: No module named no_such_reader")


def test_the_built_in_trainer_stands_in_for_a_stored_sweep_and_for_a_model_of_no_class(here):
    words = ["model=tiny", "cluster=cpu", "framework=transformers", "out=old"]
    assert load_request(words).stand_in is None
    assert load_request([*words, "model.norm=layernorm"]).stand_in.built_in
    stored = load_request([*words, f"trainer.entry={FULL_ENTRY}"])
    (here / "old").mkdir()
    (here / "old/config.yaml").write_text(json.dumps(to_config(stored)))
    assert identity_of(load_request(words)) == identity_of(stored)
