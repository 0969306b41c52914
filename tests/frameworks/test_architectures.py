"""The flat keys are built as the class of transformers that has them, or are refused by name."""

from dataclasses import replace

import pytest

from autotune.frameworks.transformers.architectures import config_of
from autotune.inputs.config.presets import find_presets
from autotune.schema.errors import BadInput
from support.requests import problem_of

WITHOUT_A_CLASS = {
    "glm-130b": "model.norm=layernorm",
    "instella-3b": "model.qk_norm=full_width",
    "zaya1-base": "model.normalized_routing=false",
}
PRESETS = sorted(set(find_presets()["model"]) - set(WITHOUT_A_CLASS))
MOE = "model.experts=8 model.experts_per_token=2 model.expert_ffn_hidden=64"
WINDOWS = "model.sliding_window=16 model.full_attention_layers=2"
LFM = "model.qk_norm=per_head model.conv_kernel=3"
# No preset has these types.
WORDS_BY_TYPE = {
    "olmo2": "model.qk_norm=full_width model.pre_norms=false model.post_norms=true",
    "gemma3_text": f"model.qk_norm=per_head model.post_norms=true {WINDOWS}",
    "glm4_moe": f"{MOE} model.router=sigmoid model.rope_share=0.5 model.dense_layers=1",
    "lfm2": f"{LFM} model.layer_pattern=C-C-*-C-",
    "lfm2_moe": f"{LFM} {MOE} model.router=sigmoid model.layer_pattern=C-CE*ECE",
    "qwen3_next": "model=qwen3.5-35b-a3b model.normalized_routing=false",
}


def model_of(words):
    return problem_of(f"cluster=h100 {words if 'model=' in words else 'model=tiny ' + words}").model


def built(model):
    import torch

    from autotune.trainers.profiling.building import build

    with torch.device("meta"):
        return build(config_of(model))


def parameters(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.heavy
@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_the_parameters_of_its_class(name):
    model = replace(model_of(f"model={name}"), mtp_layers=0)
    module = built(model)
    assert parameters(module) == model.parameters
    if model.learned_positions is None and model.rope_share:
        assert module.config.rope_parameters["rope_theta"] == model.rope_theta


@pytest.mark.heavy
@pytest.mark.parametrize("model_type", WORDS_BY_TYPE)
def test_flat_keys_find_a_class_that_no_preset_has(model_type):
    model = model_of(WORDS_BY_TYPE[model_type])
    module = built(model)
    assert (module.config.model_type, parameters(module)) == (model_type, model.parameters)


def test_windows_are_in_the_layers_that_the_model_has_them_in():
    config = config_of(model_of(f"model.qk_norm=per_head {WINDOWS}"))
    assert config["layer_types"] == ["sliding_attention", "full_attention"] * 2
    assert (config["sliding_window"], config["use_sliding_window"]) == (16, True)


@pytest.mark.parametrize(
    ("words", "setting"),
    [
        *((f"model={name}", setting) for name, setting in WITHOUT_A_CLASS.items()),
        ("model=deepseek-v3 model.mtp_layers=1", "model.mtp_layers=1"),
        ("model=gpt2 model.kv_heads=4", "model.kv_heads=4"),
        ("model.out_bias=true", "model.out_bias=true"),
    ],
)
def test_a_model_that_no_class_has_is_refused_by_its_setting(words, setting):
    with pytest.raises(BadInput, match=f"No class of transformers .* cannot have {setting}\\."):
        config_of(model_of(words))
