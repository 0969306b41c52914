"""Write the script whose ConfigContainer has the model. The recipe comes to it as overrides."""

from autotune.frameworks.megatron.hybrid import written_pattern
from autotune.frameworks.megatron.model import model_flags
from autotune.frameworks.source import Code, call, nested
from autotune.schema.model import Model
from autotune.schema.problem import Problem

PROVIDER_MODULES = {
    "GPTModelProvider": "gpt_provider",
    "MLAModelProvider": "mla_provider",
    "HybridModelProvider": "hybrid.hybrid_provider",
}
RENAMED_FIELDS = {
    "norm-epsilon": "layernorm_epsilon",
    "num-experts": "num_moe_experts",
}
"""The provider's field for each of Megatron-LM's flags that is not named after it."""
NEGATED_FIELDS = {
    "untie-embeddings-and-output-weights": "share_embeddings_and_output_weights",
    "disable-bias-linear": "add_bias_linear",
    "no-rope-fusion": "apply_rope_fusion",
    "no-bias-gelu-fusion": "bias_activation_fusion",
}
# These hold Python, which Megatron-LM evaluates.
EVALUATED_FLAGS = ("moe-layer-freq", "window-attn-skip-freq")
# The provider says these in other fields.
UNNEEDED_FLAGS = (
    *("swiglu", "squared-relu", "quick-geglu"),
    *("group-query-attention", "max-position-embeddings"),
)
ACTIVATIONS = {"relu2": "squared_relu", "clamped_swiglu": "quick_gelu", "gelu_tanh": "gelu"}

TEMPLATE = '''"""A model for Megatron Bridge, by autotune. launch.sh has the recipe."""

import sys
from functools import partial

from megatron.bridge.models.{provider_module} import {provider}
from megatron.bridge.training.config import (
    CheckpointConfig,
    ConfigContainer,
    DistributedDataParallelConfig,
    GPTDatasetConfig,
    LoggerConfig,
    OptimizerConfig,
    SchedulerConfig,
    TokenizerConfig,
    TrainingConfig,
    ValidationConfig,
)
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides
from megatron.bridge.utils.activation_map import str_to_callable
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec


def model():
    return {model}


def config():
    return ConfigContainer(
        model=model(),
        train=TrainingConfig(),
        validation=ValidationConfig(eval_iters=0),
        optimizer=OptimizerConfig(min_lr=0.0),
        scheduler=SchedulerConfig(),
        ddp=DistributedDataParallelConfig(check_for_nan_in_grad=True),
        # Until dataset.data_path is set, the tokens are made up.
        dataset=GPTDatasetConfig(
            seq_length={seq_len},
            random_seed=1234,
            split="969,30,1",
            dataloader_type="single",
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
        ),
        tokenizer=TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size={vocab}),
        logger=LoggerConfig(),
        checkpoint=CheckpointConfig(),
    )


def main():
    run = process_config_with_overrides(config(), cli_overrides=sys.argv[1:])
    if run.optimizer.lr is None:
        sys.exit("Add optimizer.lr=YOUR_RATE.")
    if run.scheduler.start_weight_decay is None:
        run.scheduler.start_weight_decay = run.optimizer.weight_decay
        run.scheduler.end_weight_decay = run.optimizer.weight_decay
    pretrain(run, forward_step)


if __name__ == "__main__":
    main()
'''


def script_source(problem: Problem) -> str:
    """Return the text of the script."""
    model, provider = problem.model, _provider(problem.model)
    return TEMPLATE.format(
        provider=provider,
        provider_module=PROVIDER_MODULES[provider],
        model=nested(call(provider, **_provider_fields(problem))),
        seq_len=problem.job.seq_len,
        vocab=model.vocab,
    )


def _provider(model: Model) -> str:
    if model.layer_pattern:
        return "HybridModelProvider"
    return "MLAModelProvider" if model.kv_lora_rank else "GPTModelProvider"


def _provider_fields(problem: Problem) -> dict[str, object]:
    model = problem.model
    values = model_flags(model, problem.job.seq_len)
    activation = ACTIVATIONS.get(model.activation, model.activation)
    fields: dict[str, object] = {
        "activation_func": Code(f"str_to_callable({activation!r})"),
        "gated_linear_unit": model.gated_mlp,
        "hidden_dropout": model.dropout,
        "attention_dropout": model.dropout,
        # Megatron-LM has these without a flag.
        "apply_rope_fusion": values["position-embedding-type"] == "rope",
        "bias_activation_fusion": model.activation != "relu2",
        "bias_dropout_fusion": True,
        "masked_softmax_fusion": True,
        "persist_layer_norm": True,
        "attention_softmax_in_fp32": False,
        "deallocate_pipeline_outputs": True,
        "rotary_scaling_factor": 1.0 if model.kv_lora_rank else None,
    }
    for flag, value in values.items():
        if flag in NEGATED_FIELDS:
            fields[NEGATED_FIELDS[flag]] = not value
        elif flag in EVALUATED_FLAGS:
            fields[flag.replace("-", "_")] = Code(str(value))
        elif flag == "window-size":
            fields["window_size"] = Code(f"({value})")
        elif flag == "q-lora-rank":  # Left out, it would have a default.
            fields["q_lora_rank"] = Code(str(value))
        elif flag not in UNNEEDED_FLAGS:
            fields[RENAMED_FIELDS.get(flag, flag.replace("-", "_"))] = value
    if model.layer_pattern:
        fields["hybrid_layer_pattern"] = written_pattern(model, [range(model.layers)])
        fields["is_hybrid_model"] = True
    elif model.experts or model.kv_lora_rank:  # The default has one kind of layer, without MLA.
        spec = "partial(get_gpt_decoder_block_spec, use_transformer_engine=True)"
        fields["transformer_layer_spec"] = Code(spec)
    return fields
