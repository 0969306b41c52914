"""Write the body of the function that returns a config for torchtitan 0.3."""

from collections.abc import Iterator

from autotune.frameworks.hyperparameters import stated_values
from autotune.frameworks.source import Code, call
from autotune.frameworks.torchtitan import families
from autotune.frameworks.torchtitan.attention import backend_in_0_3
from autotune.frameworks.torchtitan.keys import (
    DISPATCHER_BACKENDS,
    MODULES_BY_CHUNK,
    PIPELINE_MICRO_BATCH,
    RECOMPUTE_CLASSES,
    local_batch_size,
)
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Recipe

RECOMPUTE = {mode: f"{name}.Config()" for mode, name in RECOMPUTE_CLASSES.items()} | {
    "none": "None"
}
BIAS_UPDATE_RATE = 0.001  # as in all its MoE models

BODY = """from torchtitan.components import quantization
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optimizer import default_adamw
from torchtitan.config import CompileConfig, ParallelismConfig
from torchtitan.distributed.activation_checkpoint import FullAC, SelectiveAC
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataLoader
from torchtitan.models import {package} as family

spec = family.model_registry("debugmodel")  # for its functions; the model is replaced
spec.flavor = NAME
spec.model = with_norm_eps({model})
{conversions}optimizer = {optimizer}
{moments}# This is its default, of which it warns unless a flag names a checkpoint to start from.
loads_only_the_model = any("checkpoint.initial" in word for word in sys.argv)
return {trainer}
"""


def function_body(problem: Problem, recipe: Recipe) -> str:
    """Return the statements, which use the names that the module's top defines."""
    model = problem.model
    conversions = [
        f"spec.model = {converter}.build().convert(spec.model)\n"
        for converter in _converters(model, recipe)
    ]
    adamw = stated_values(problem.job, {"learning_rate": "lr", "adam_eps": "eps"})
    has_bf16_moments = recipe.optimizer_state_dtype == "bf16"
    return BODY.format(
        package=families.family_of(model).package,
        model=_model(model, problem.job.seq_len, recipe),
        conversions="".join(conversions),
        optimizer=call("default_adamw", **adamw),
        moments='optimizer.implementation = "fused_opt_states_bf16"\n' if has_bf16_moments else "",
        trainer=_trainer(problem, recipe),
    )


def _model(model: Model, seq_len: int, recipe: Recipe) -> Code:
    return call(
        f"family.{families.family_of(model).model_class}.Config",
        dim=model.hidden,
        vocab_size=model.vocab,
        enable_weight_tying=model.tied_embeddings,
        tok_embeddings=families.embedding(model),
        layers=_layers(model, seq_len, recipe),
        norm=families.final_norm(model),
        lm_head=families.head(model),
    )


def _layers(model: Model, seq_len: int, recipe: Recipe) -> Code:
    family = families.family_of(model)
    is_deepseek = family is families.DEEPSEEK_V3
    return call(
        f"family.{families.layers_builder(model)}",
        Code("**LAYERS"),
        rope=families.rope(model, max_seq_len=seq_len),
        attn_backend=backend_in_0_3(recipe),
        moe_comm_backend=DISPATCHER_BACKENDS[recipe.moe_dispatcher] if model.experts else None,
        router_score_func=model.router if is_deepseek else None,
        non_blocking_capacity_factor=Code("None") if is_deepseek else None,
        load_balance_coeff=BIAS_UPDATE_RATE if family is families.GPT_OSS else None,
    )


def _converters(model: Model, recipe: Recipe) -> Iterator[Code]:
    """Yield what quantises the model. The head, the routers and the last layers stay in BF16."""
    if recipe.precision not in LOW_PRECISIONS:
        return
    settings: dict[str, object]
    if recipe.precision == "fp8":
        in_bf16 = range(model.layers - recipe.bf16_last_layers, model.layers)
        last_layers = [f"layers.{layer}." for layer in in_bf16]
        prefix = "quantization.Float8"
        settings = {"recipe_name": "rowwise", "filter_fqns": ["lm_head", "router", *last_layers]}
    else:
        prefix = f"quantization.{recipe.precision.upper()}"
        settings = {"fqns": families.quantised_names(model, recipe.bf16_last_layers)}
    yield call(f"{prefix}LinearConverter.Config", **settings, model_compile_enabled=recipe.compile)
    if model.experts:
        yield call(f"{prefix}GroupedExpertsConverter.Config", model_compile_enabled=recipe.compile)


def _trainer(problem: Problem, recipe: Recipe) -> Code:
    job = problem.job
    training = call(
        "TrainingConfig",
        Code("**TRAINING"),
        seq_len=job.seq_len,
        global_batch_size=job.global_batch,
        local_batch_size=local_batch_size(problem, recipe),
        **stated_values(job, {"grad_clip": "max_norm"}, no_clipping=Code("float('inf')")),
    )
    pipeline = {PIPELINE_MICRO_BATCH: recipe.micro_batch, MODULES_BY_CHUNK: Code("CHUNKS")}
    pipeline = {key.removeprefix("parallelism."): value for key, value in pipeline.items()}
    return call(
        "Trainer.Config",
        Code("**common_sections()"),
        model_spec=Code("spec"),
        dataloader=call("HuggingFaceTextDataLoader.Config", dataset=Code("DATASET")),
        optimizer=Code("optimizer"),
        training=training,
        parallelism=call(
            "ParallelismConfig", Code("**PARALLELISM"), **(pipeline if recipe.pp > 1 else {})
        ),
        checkpoint=Code("CheckpointManager.Config(initial_load_model_only=loads_only_the_model)"),
        activation_checkpoint=Code(RECOMPUTE[recipe.recompute]),
        compile=call(
            "CompileConfig", enable=recipe.compile, enable_async_tensor_parallel=recipe.tp_overlap
        ),
        debug=call("DebugConfig", **stated_values(job, {"seed": "seed"})),
    )
