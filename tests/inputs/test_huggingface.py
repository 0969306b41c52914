"""Read config.json. tests/trainers/test_model.py checks the shapes against transformers itself."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from support.huggingface import CONFIGS, DEEP_CONFIGS


def load(source, *words):
    return load_request([f"model={source}", "cluster=cpu", *words])


def test_a_file_and_its_folder_give_the_same_model_and_take_overrides(here):
    (here / "a=b, c").mkdir()
    (here / "a=b, c/config.json").write_text(json.dumps(CONFIGS["qwen2"]), encoding="utf-8-sig")
    model = load("a=b, c").problem.model
    assert model == load("./a=b, c/config.json").problem.model
    assert (model.name, model.qkv_bias, model.out_bias) == ("a=b, c", True, False)
    assert load("a=b, c", "model.layers=9").problem.model.layers == 9


@pytest.mark.parametrize("name", DEEP_CONFIGS)
@pytest.mark.heavy
def test_parameters_and_windows_equal_transformers(here, name):
    (here / "config.json").write_text(json.dumps(DEEP_CONFIGS[name]))
    model = load("config.json").problem.model
    config = AutoConfig.from_pretrained(here)
    with torch.device("meta"):
        assert model.parameters == AutoModelForCausalLM.from_config(config).num_parameters()
    windowed = (getattr(config, "layer_types", None) or []).count("sliding_attention")
    windows = [model.window_of(layer) for layer in range(model.layers)]
    assert [window for window in windows if window] == [model.sliding_window] * windowed


def test_a_vision_tower_is_counted_and_the_outer_config_ties_the_head(here):
    vision = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "image_size": 56}
    nested = {
        "model_type": "mistral3",
        "tie_word_embeddings": True,
        "text_config": CONFIGS["mistral"] | {"tie_word_embeddings": False},
        "vision_config": vision | {"patch_size": 14},
    }
    (here / "config.json").write_text(json.dumps(nested))
    (here / "flat.json").write_text(json.dumps(CONFIGS["mistral"] | {"tie_word_embeddings": True}))
    request = load("config.json", "model.name=flat")
    assert request.problem.model == load("flat.json").problem.model
    assert "vision tower, which is only stored" in request.notes[0]
    with torch.device("meta"):
        theirs = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(here))
    assert request.problem.model.parameters == theirs.num_parameters()


@pytest.mark.parametrize(
    "config",
    [
        CONFIGS["llama"] | {"model_type": "granite"},  # Llama's weights, with scales of its own
        DEEP_CONFIGS["qwen3_moe"] | {"decoder_sparse_step": 2},
        CONFIGS["llama"] | {"hidden_act": "mish"},
    ],
    ids=["granite", "dense layers among experts", "another activation"],
)
def test_a_model_that_the_flat_keys_do_not_describe_is_not_taken_for_one_that_they_do(here, config):
    (here / "config.json").write_text(json.dumps(config))
    model = load("config.json").problem.model
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(here))
    assert (model.architecture, model.parameters) == (
        type(theirs).__name__,
        theirs.num_parameters(),
    )


def test_a_size_that_is_saved_as_text_or_with_a_point_is_read(here):
    untidy = {"hidden_size": 48.0, "num_hidden_layers": "2"}
    (here / "untidy.json").write_text(json.dumps(CONFIGS["llama"] | untidy))
    (here / "clean.json").write_text(json.dumps(CONFIGS["llama"]))
    assert load("untidy.json", "model.name=clean").problem.model == load("clean.json").problem.model


def test_dropout_is_not_dropped_silently(here):
    # GPT-2's is on unless the config turns it off.
    (here / "config.json").write_text(json.dumps(CONFIGS["gpt2"]))
    request = load("config.json")
    assert request.problem.model.dropout == 0.1 and "dropout" in request.notes[0]
    (here / "config.json").write_text(json.dumps(CONFIGS["llama"]))
    assert load("config.json").notes == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"model_type": "lama"}), "has no model type lama. The nearest is llama"),
        (json.dumps({"hidden_size": 64}), "does not state model_type"),
        (json.dumps({"model_type": "clap"}), "has no class that trains a clap"),
        (json.dumps({"_class_name": "UNet2DModel"}), "UNet2DModel is not a diffusion transformer"),
        (json.dumps(CONFIGS["llama"] | {"hidden_size": None}), "hidden_size"),
        (json.dumps(CONFIGS["llama"] | {"hidden_size": "wide"}), "hidden_size.*wide"),
        (json.dumps(CONFIGS["llama"] | {"num_hidden_layers": -1}), "num_hidden_layers=-1"),
        (json.dumps(CONFIGS["llama"] | {"num_hidden_layers": 10**9}), "at most 4,096"),
        ('{\n"model_type": }', "line 2"),
        ("[1]", "must hold keys"),
        ("[" * 100_000, "nested more than 32 deep"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_config_is_explained(here, text, message):
    (here / "config.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        load("config.json")


@pytest.mark.parametrize("source", ["./missing", "missing.json", "a/b/c", "models/config.json"])
def test_a_missing_path_is_not_sent_to_the_hub(here, source):
    with pytest.raises(BadInput, match="does not exist"):
        load(source)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("hub_id", "preset", "dropout"),
    [("HuggingFaceTB/SmolLM2-135M", "smollm2-135m", 0), ("openai-community/gpt2", "gpt2", 0.1)],
)
def test_a_hub_id_gives_the_preset_of_the_same_model(hub_id, preset, dropout):
    # Presets have no dropout, since the built-in trainer has none.
    expected = replace(load(preset).problem.model, dropout=dropout)
    assert load(hub_id, f"model.name={preset}").problem.model == expected


@pytest.mark.parametrize(("name", "is_exact"), [("qwen2-windowed", False), ("gpt_oss", True)])
def test_full_attention_in_other_layers_than_ours_is_called_approximate(here, name, is_exact):
    (here / "config.json").write_text(json.dumps(DEEP_CONFIGS[name]))
    notes = load_request(["model=config.json", "cluster=cpu"]).notes
    is_approximate = any("is approximate: its layers with full attention" in note for note in notes)
    assert is_approximate != is_exact
