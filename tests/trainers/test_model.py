"""The decoder has the parameters of transformers' model and, with its weights, the same logits."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from autotune.inputs.config.request import load_request
from autotune.trainers.internals.kernels import flash_with_window
from autotune.trainers.model import Decoder
from support.huggingface import CONFIGS, OF_OTHER_LAYERS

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
    "attention_post_norm": "post_attention_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
    "shared": "shared_experts",
    "key_value": "kv_b_proj",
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


def their_routed_weight(mlp, name):
    """Return their router's or experts' weight, stacked as our hidden x width matrices are."""
    if name.startswith("router"):
        return (getattr(mlp, "router", None) or mlp.gate).get_parameter(name.rpartition(".")[2])
    kind, _, bias = name.removeprefix("experts.").partition("_")
    their_name = "down_proj" if kind == "down" else "gate_up_proj"
    weight = mlp.experts.get_parameter(f"{their_name}_bias" if bias else their_name)
    is_gpt_oss = hasattr(mlp, "router")  # its matrices are transposed, with gate and up interleaved
    if kind != "down":
        half = ("gate", "up").index(kind)
        weight = weight[..., half::2] if is_gpt_oss else weight.chunk(2, 1)[half].mT
    elif is_gpt_oss and not bias:
        weight = weight.mT
    return weight.flatten(0, -2)


def their_latent_weight(attention, name):
    """Return one of their latent attention's weights in our layout.

    DeepSeek's RoPE pairs neighbouring channels, and one projection gives both its latent and its
    RoPE key.
    """

    def in_halves(rows):
        return torch.cat([rows[..., ::2, :], rows[..., 1::2, :]], -2)

    latent, rope_key = attention.kv_a_proj_with_mqa.weight.split(attention.kv_lora_rank)
    heads = (attention.q_b_proj or attention.q_proj).weight.unflatten(0, (attention.num_heads, -1))
    no_rope, rope = heads.split(attention.qk_nope_head_dim, 1)
    return {
        "query_latent.0": lambda: attention.q_a_proj.weight,
        "query_latent.1": lambda: attention.q_a_layernorm.weight,
        "query": lambda: torch.cat([no_rope, in_halves(rope)], 1).flatten(0, 1),
        "key_value_latent.0": lambda: latent,
        "key_value_latent.1": lambda: attention.kv_a_layernorm.weight,
        "rope_key": lambda: in_halves(rope_key),
    }[name]()


def their_weight(theirs, name):
    """Return the weight of their model that our parameter of this name stands for."""
    has_latents = hasattr(theirs.config, "kv_lora_rank")
    match name.split("."):
        case ["head", "weight"]:
            return theirs.lm_head.weight
        case ["layers", index, "mlp", "routed", *rest]:
            return their_routed_weight(theirs.model.layers[int(index)].mlp, ".".join(rest))
        case ["layers", index, "attention", "sinks", _]:
            return theirs.model.layers[int(index)].self_attn.sinks
        case ["layers", index, "attention", part, *rest, _] if has_latents:
            if part not in ("out", "key_value"):
                attention = theirs.model.layers[int(index)].self_attn
                return their_latent_weight(attention, ".".join([part, *rest]))
    return their_renamed_weight(theirs, name.split("."))


def their_renamed_weight(theirs, parts):
    is_gpt2 = theirs.config.model_type == "gpt2"
    their_names = GPT2_NAMES if is_gpt2 else LLAMA_NAMES
    their_path = ".".join(their_names.get(part, part) for part in parts)
    weight = theirs.base_model.get_parameter(their_path)
    if not is_gpt2 or parts[0] != "layers":
        return weight
    # GPT-2 stores its matrices transposed, and q, k and v as one.
    fused = ["query", "key", "value"]
    if parts[-2] in fused:
        return weight.t().chunk(3)[fused.index(parts[-2])]
    return weight.t()


@pytest.mark.parametrize("name", CONFIGS | OF_OTHER_LAYERS)
@torch.no_grad()
@pytest.mark.heavy
def test_decoder_equals_transformers(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps((CONFIGS | OF_OTHER_LAYERS)[name]))
    model = load_request([f"model={tmp_path}", "cluster=cpu"]).problem.model
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).eval()
    for weight_name, parameter in theirs.named_parameters():
        parameter.normal_(std=0.3)  # so that biases and norm weights matter
        if weight_name.endswith("gate_up_proj_bias"):
            parameter.normal_(std=5)  # and gpt-oss's clamps
    ours = Decoder(model)
    for weight_name, parameter in ours.named_parameters():
        parameter.copy_(their_weight(theirs, weight_name))

    our_parameters = sum(parameter.numel() for parameter in ours.parameters())
    assert model.parameters == theirs.num_parameters() == our_parameters
    tokens = torch.randint(model.vocab, (2, 24))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=1e-4)


def test_the_cuda_kernel_gets_the_window_in_backward_too():
    """The kernel needs a GPU, but its signature and its derivative do not."""
    q, k, v = (
        torch.empty(2, 64, heads, 16, device="meta", dtype=torch.bfloat16, requires_grad=True)
        for heads in (8, 2, 2)
    )
    mixed = flash_with_window(q, k, v, 0.25, window=5)
    assert (mixed.grad_fn._saved_window_size_left, mixed.grad_fn._saved_window_size_right) == (4, 0)
    assert mixed.shape == q.shape
    grads = torch.autograd.grad(mixed.sum(), (q, k, v))
    assert [grad.shape for grad in grads] == [q.shape, k.shape, v.shape]
