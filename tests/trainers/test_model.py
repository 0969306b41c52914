"""The decoder is the architecture that the config names: same parameters, and with the same weights, same logits."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from autotune.inputs.request import load_request
from autotune.trainers.model import Decoder
from support.huggingface import CONFIGS

LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "o_proj",
    "query_norm": "q_norm",
    "key_norm": "k_norm",
    "gate": "gate_proj",
    "up": "up_proj",
    "down": "down_proj",
}
GPT2_NAMES = {
    "embedding": "wte",
    "positions": "wpe",
    "layers": "h",
    "attention_norm": "ln_1",
    "mlp_norm": "ln_2",
    "norm": "ln_f",
    "attention": "attn",
    **dict.fromkeys(["query", "key", "value"], "c_attn"),
    **dict.fromkeys(["out", "down"], "c_proj"),
    "up": "c_fc",
}


def their_weight(theirs, name):
    if name == "head.weight":
        return theirs.lm_head.weight
    is_gpt2, parts = theirs.config.model_type == "gpt2", name.split(".")
    weight = theirs.base_model.get_parameter(
        ".".join((GPT2_NAMES if is_gpt2 else LLAMA_NAMES).get(p, p) for p in parts)
    )
    if is_gpt2 and parts[0] == "layers":  # GPT-2 stores its matrices transposed, and q, k and v as one
        weight, fused = weight.t(), ["query", "key", "value"]
        return weight.chunk(3)[fused.index(parts[-2])] if parts[-2] in fused else weight
    return weight


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_decoder_equals_transformers(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    model = load_request([f"model={tmp_path}", "cluster=cpu"]).problem.model
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).eval()
    for parameter in theirs.parameters():
        parameter.normal_(std=0.3)  # so that biases and norm weights matter
    ours = Decoder(model)
    for weight_name, parameter in ours.named_parameters():
        parameter.copy_(their_weight(theirs, weight_name))

    assert model.parameters == theirs.num_parameters() == sum(parameter.numel() for parameter in ours.parameters())
    tokens = torch.randint(model.vocab, (2, 24))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=1e-4)
