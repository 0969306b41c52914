"""Adapters on experts, shared experts and the head have the sizes that PEFT gives them."""

import json

import pytest

from autotune.frameworks.native.limits import untrainable
from autotune.frameworks.targets import target_named
from autotune.frameworks.transformers.configs import peft_config
from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.pipeline import stage_at
from autotune.schema.errors import BadInput
from support.requests import explained, memory_of, problem_of, step_s

SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 160,
}
CONFIGS = {
    "llama": SIZES | {"model_type": "llama", "tie_word_embeddings": True},
    "qwen": SIZES | {"model_type": "qwen3_moe", "num_experts": 8, "head_dim": 16},
    "deepseek": SIZES
    | {"model_type": "deepseek_v3", "n_routed_experts": 8, "first_k_dense_replace": 1}
    | {"n_shared_experts": 2, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0}
    | {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8}
    | {"qk_nope_head_dim": 16, "v_head_dim": 16},
}
# Reading a config.json takes seconds, so the simpler models are stated by their keys.
FLAT_SIZES = (
    "model=tiny model.layers=3 model.hidden=64 model.ffn_hidden=96 model.heads=4 model.kv_heads=4 "
    "model.head_dim=16 model.vocab=160"
)
FLAT_KEYS = {
    "llama": "model.tied_embeddings=true",
    "qwen": "model.experts=8 model.experts_per_token=2 model.expert_ffn_hidden=24",
}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DENSE_UP = ["layers.0.mlp.up_proj", "shared_experts.up_proj"]
LORA = "cluster=h100 framework=transformers job.adapter=lora"
MIXTRAL = f"model=mixtral-8x7b {LORA} recipe.zero=3"


def trained_by_peft(name, keywords):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

    is_scoring = keywords.get("task_type") == "SEQ_CLS"
    kind = AutoModelForSequenceClassification if is_scoring else AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(AutoConfig.for_model(**CONFIGS[name], num_labels=1))
        adapted = get_peft_model(model, LoraConfig(**{"r": 16, **keywords}))
    return sum(weight.numel() for weight in adapted.parameters() if weight.requires_grad)


def words_for(name, folder, words):
    if name in FLAT_KEYS:
        return f"{FLAT_SIZES} {FLAT_KEYS[name]} {LORA} job.seq_len=64 {words}"
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return f"model={folder / 'config.json'} {LORA} job.seq_len=64 {words}"


def trained_by_us(words):
    estimate = explained(words).estimate
    return stage_at(Layouts(estimate.problem, Recipes.of([estimate.recipe])), 0).trained.whole


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT warns of an adapter on a tied head.
@pytest.mark.parametrize(
    ("name", "words", "keywords"),
    [
        ("llama", "job.lora_targets=lm_head", {"target_modules": ["lm_head"]}),
        ("llama", "job.task=reward", {"target_modules": "all-linear", "task_type": "SEQ_CLS"}),
        ("qwen", "", {"target_modules": ATTENTION}),
        ("qwen", "job.lora_targets=experts", {"target_modules": [], **EXPERTS}),
        ("qwen", "job.lora_targets=all+experts", {"target_modules": ATTENTION, **EXPERTS}),
        ("deepseek", "job.lora_targets=experts", {"target_modules": [], **EXPERTS}),
        ("deepseek", "job.lora_targets=up", {"target_modules": DENSE_UP}),
    ],
)
def test_the_trained_parameters_are_pefts(name, words, keywords, tmp_path):
    assert trained_by_us(words_for(name, tmp_path, words)) == trained_by_peft(name, keywords)


@pytest.mark.heavy
@pytest.mark.parametrize("targets", ["experts", "query+experts"])
def test_the_exported_config_adapts_what_was_estimated(targets, tmp_path):
    words = words_for("qwen", tmp_path, f"job.lora_targets={targets}")
    assert not target_named("transformers").inexpressible(problem_of(words))
    assert trained_by_us(words) == trained_by_peft("qwen", peft_config(problem_of(words)))


def test_peft_keeps_a_merged_copy_of_the_experts_unless_it_recomputes_them():
    experts_bytes = 2 * 32 * 8 * 3 * 4096 * 14336
    words = f"{MIXTRAL} job.lora_targets=experts"

    def added_bytes(recompute):
        sizes = [memory_of(f"{job} recipe.recompute={recompute}") for job in (words, MIXTRAL)]
        # Without the copy, the peak comes in forward, where one more layer is gathered.
        with_copy, without = (size["activations"] + size["gathered"] for size in sizes)
        return with_copy - without

    assert added_bytes("none") == pytest.approx(experts_bytes, rel=0.05)
    assert 0 < added_bytes("full") < 2 * experts_bytes / 32
    assert step_s(words) > step_s(MIXTRAL)


@pytest.mark.parametrize(
    ("model", "target"), [("llama3-8b", "head"), ("deepseek-v3", "up"), ("mixtral-8x7b", "experts")]
)
def test_what_cannot_adapt_a_target_names_it(model, target):
    problem = problem_of(f"model={model} {LORA} job.lora_targets=query+{target}")
    assert f"job.lora_targets={target}" in untrainable(problem)
    refused = [] if target == "experts" else [f"adapters on this model's {target}"]
    assert target_named("transformers").inexpressible(problem) == refused


def test_dora_does_not_reach_experts():
    with pytest.raises(BadInput, match=r"Use job\.adapter=lora"):
        problem_of(f"{MIXTRAL} job.adapter=dora job.lora_targets=experts")
