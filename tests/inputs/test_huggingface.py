"""Read config.json. tests/trainers/test_model.py checks the shapes against transformers itself."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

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
def test_parameters_and_windows_equal_transformers(here, name):
    (here / "config.json").write_text(json.dumps(DEEP_CONFIGS[name]))
    model = load("config.json").problem.model
    config = AutoConfig.from_pretrained(here)
    with torch.device("meta"):
        assert model.parameters == AutoModelForCausalLM.from_config(config).num_parameters()
    windowed = (getattr(config, "layer_types", None) or []).count("sliding_attention")
    windows = [model.window_of(layer) for layer in range(model.layers)]
    assert [window for window in windows if window] == [model.sliding_window] * windowed


def test_a_nested_text_config_gives_the_language_model(here):
    nested = {
        "model_type": "mistral3",
        "tie_word_embeddings": True,
        "text_config": CONFIGS["mistral"],
    }
    (here / "nested.json").write_text(json.dumps(nested))
    (here / "flat.json").write_text(json.dumps(CONFIGS["mistral"] | {"tie_word_embeddings": True}))
    assert load("nested.json", "model.name=flat").problem.model == load("flat.json").problem.model
    assert "more than a language model" in load("nested.json").notes[0]


def test_dropout_is_not_dropped_silently(here):
    # GPT-2's is on unless the config turns it off.
    (here / "config.json").write_text(json.dumps(CONFIGS["gpt2"]))
    assert "dropout" in load("config.json").notes[0]
    (here / "config.json").write_text(json.dumps(CONFIGS["llama"]))
    assert load("config.json").notes == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            json.dumps(CONFIGS["llama"] | {"model_type": "gemma2"}),
            "is a gemma2, .* nearest .* is gemma3_text",
        ),
        (
            json.dumps({"model_type": "jamba", "num_experts": 16}),
            "is a jamba, .* nearest .* is mixtral",
        ),
        (
            json.dumps({"model_type": "llama4", "text_config": {"model_type": "llama4_text"}}),
            "is a llama4_text",
        ),
        (json.dumps(DEEP_CONFIGS["qwen3_moe"] | {"decoder_sparse_step": 2}), "dense layers among"),
        (json.dumps(DEEP_CONFIGS["deepseek_v3"] | {"v_head_dim": 4}), "v_head_dim"),
        (
            json.dumps(CONFIGS["qwen3"] | {"layer_types": ["linear_attention"] * 2}),
            "with linear_attention",
        ),
        (json.dumps(CONFIGS["llama"] | {"hidden_size": None}), "does not state hidden_size"),
        (json.dumps(CONFIGS["llama"] | {"hidden_size": "wide"}), "hidden_size=wide is not valid"),
        (
            json.dumps(CONFIGS["llama"] | {"hidden_act": "relu2"}),
            "hidden_act=relu2 is not supported",
        ),
        (json.dumps(CONFIGS["llama"] | {"num_hidden_layers": -1}), "greater than 0"),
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
    ("hub_id", "preset"),
    [("HuggingFaceTB/SmolLM2-135M", "smollm2-135m"), ("openai-community/gpt2", "gpt2")],
)
def test_a_hub_id_gives_the_preset_of_the_same_model(hub_id, preset):
    assert load(hub_id, f"model.name={preset}").problem.model == load(preset).problem.model


@pytest.mark.parametrize(("name", "is_exact"), [("qwen2-windowed", False), ("gpt_oss", True)])
def test_full_attention_in_other_layers_than_ours_is_called_approximate(here, name, is_exact):
    (here / "config.json").write_text(json.dumps(DEEP_CONFIGS[name]))
    notes = load_request(["model=config.json", "cluster=cpu"]).notes
    is_approximate = any("is approximate: its layers with full attention" in note for note in notes)
    assert is_approximate != is_exact
