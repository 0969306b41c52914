"""Write the body of the function that returns a config for torchtitan 0.4."""

from collections.abc import Iterator

from autotune.frameworks.hyperparameters import stated_values
from autotune.frameworks.source import Code, call, nested
from autotune.frameworks.torchtitan import families
from autotune.frameworks.torchtitan.attention import backend_in_0_4
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Recipe

RECOMPUTE = {
    "none": "None",
    # Its default saves every dense projection's output, which takes more memory than is estimated.
    "selective": "remat.ActivationRematConfig(save_regions=['*'], recompute_regions=['*.w13.*'])",
    "full": "remat.FullActivationRematConfig()",
}
DISPATCHER_CLASSES = {"deepep": "DeepEPTokenDispatcher", "hybridep": "HybridEPTokenDispatcher"}
AUX_LOSS_COEFFICIENT = 0.001  # as in all its MoE models

BODY = """from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import transform
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat as remat
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.models.common import attention, decoder_sharding
from torchtitan.models.common.attention import cp_attention, cp_mla
from torchtitan.models.common.moe import token_dispatcher
from torchtitan.models.{package} import flavors as family

model = with_norm_eps({model})
{changes}return {trainer}
"""


def function_body(problem: Problem, recipe: Recipe) -> str:
    """Return the statements, which use the names that the module's top defines."""
    model = problem.model
    # A dispatcher must be in place before a converter pads its tokens.
    changes = [f"model = {change}.transform(model)\n" for change in _transforms(problem, recipe)]
    changes += [
        f"model = {converter}.build().convert(model)\n" for converter in _converters(model, recipe)
    ]
    return BODY.format(
        package=families.family_of(model).package,
        model=_model(model, problem.job.seq_len, recipe),
        changes="".join(changes),
        trainer=_trainer(problem, recipe),
    )


def _model(model: Model, seq_len: int, recipe: Recipe) -> Code:
    in_sequence = f"enable_sp={recipe.sequence_parallel}"
    embedding_sharding = f"decoder_sharding.token_embedding_sharding_config({in_sequence})"
    norm_sharding = f"decoder_sharding.pre_lm_head_norm_sharding_config({in_sequence})"
    return call(
        f"family.{families.family_of(model).model_class}.Config",
        max_context_length=seq_len,
        dim=model.hidden,
        vocab_size=model.vocab,
        enable_weight_tying=model.tied_embeddings,
        tok_embeddings=families.embedding(model, embedding_sharding),
        layers=_layers(model, seq_len, recipe),
        norm=families.final_norm(model, norm_sharding),
        lm_head=families.head(model, "decoder_sharding.lm_head_sharding_config()"),
        local_compile_regions=None if recipe.compile else [],
    )


def _layers(model: Model, seq_len: int, recipe: Recipe) -> Code:
    family = families.family_of(model)
    own: dict[str, object] = {}
    if family is families.DEEPSEEK_V3:
        own["router_score_func"] = Code(f"family.{model.router.capitalize()}.Config()")
        own["aux_loss_coeff"] = AUX_LOSS_COEFFICIENT
    elif family is families.GPT_OSS:
        own["load_balance_coeff"] = Code("None")
    elif family is families.QWEN3_5:
        own["has_vision_encoder"] = False
    return call(
        f"family.{families.layers_builder(model)}",
        Code("**LAYERS"),
        rope=families.rope(model, max_context_length=seq_len),
        attn_backend=backend_in_0_4(recipe),
        enable_sp=recipe.sequence_parallel,
        enable_ep=recipe.ep > 1 if model.experts else None,
        **own,
    )


def _transforms(problem: Problem, recipe: Recipe) -> Iterator[Code]:
    if recipe.cp > 1:
        pairs = "".join(f"{own}: {split},\n" for own, split in _split_attention(problem.model))
        mapping = Code(f"{{\n    {nested(pairs)}}}")
        yield call("transform.ContextParallelTransform", inner_attention_map=mapping)
    if recipe.tp_overlap:
        yield call(
            "transform.AsyncTensorParallelTransform",
            enable_sequence_parallel=recipe.sequence_parallel,
            disable_inplace_wgrad_accum=True,
        )
    if recipe.moe_dispatcher in DISPATCHER_CLASSES:
        tokens = recipe.micro_batch * problem.job.seq_len
        yield call(
            "transform.TokenDispatcherTransform",
            dispatcher=Code(f"token_dispatcher.{DISPATCHER_CLASSES[recipe.moe_dispatcher]}"),
            num_max_tokens_per_rank=tokens // (recipe.cp * recipe.tp),
        )


def _split_attention(model: Model) -> Iterator[tuple[str, str]]:
    """Yield each attention kernel of the model, with the one that takes its place under cp."""
    if model.kv_lora_rank:
        yield "attention.MLAAttention", "cp_mla.AllGatherKVMLAFlexAttention"
        return
    yield "attention.FlexInnerAttention", "cp_attention.AllGatherKVFlexInnerAttention"
    if families.family_of(model) is families.GPT_OSS:
        yield (
            "attention.SlidingWindowFlexInnerAttention",
            "cp_attention.AllGatherKVSlidingWindowFlexInnerAttention",
        )


def _converters(model: Model, recipe: Recipe) -> Iterator[Code]:
    if recipe.precision not in LOW_PRECISIONS:
        return
    prefix = f"transform.{recipe.precision.upper()}"
    names = families.quantised_names(model, recipe.bf16_last_layers)
    yield call(f"{prefix}LinearConverter.Config", fqns=names)
    if model.experts:
        yield call(f"{prefix}GroupedLinearConverter.Config")


def _trainer(problem: Problem, recipe: Recipe) -> Code:
    job = problem.job
    training = call(
        "TrainingConfig",
        Code("**TRAINING"),
        max_context_length=job.seq_len,
        num_tokens_per_train_step=job.global_batch * job.seq_len,
        num_tokens_per_microbatch_per_dp_rank=recipe.micro_batch * job.seq_len,
    )
    has_pipeline = recipe.pp > 1
    parallelism = call(
        "ParallelismConfig",
        Code("**PARALLELISM"),
        num_pp_microbatches=problem.accumulation_steps(recipe) if has_pipeline else None,
        pipeline_parallel_module_fqns_per_model_part=Code("CHUNKS") if has_pipeline else None,
        context_parallel_load_balancer=(
            Code("HeadTailCPLoadBalancer.Config()") if recipe.cp > 1 else None
        ),
    )
    dataset = call("ConcatThenSplitPackingConfig", dataset=Code("DATASETS[DATASET]"))
    return call(
        "Trainer.Config",
        Code("**common_sections()"),
        model=Code("model"),
        dataloader=call("GrainDataLoader.Config", dataset=dataset),
        optim=_optim(problem, recipe),
        training=training,
        parallelism=parallelism,
        activation_remat=Code(RECOMPUTE[recipe.recompute]),
        debug=call(
            "DebugConfig",
            **stated_values(job, {"seed": "seed"}),
            # On the host, shards with one seed would get the same weights.
            distinct_seed_mesh_axes=["pp", "dp_shard"] if recipe.steps_on_host else None,
        ),
    )


def _optim(problem: Problem, recipe: Recipe) -> Code:
    job = problem.job
    adamw = call(
        "AdamW.Config",
        pattern=".*",
        **stated_values(job, {"learning_rate": "lr", "adam_eps": "eps"}),
        moment_dtype="bfloat16" if recipe.optimizer_state_dtype == "bf16" else None,
    )
    return call(
        "Optim.Config",
        optimizer=call("OptimizersContainer.Config", optimizers=[adamw]),
        **stated_values(job, {"grad_clip": "max_norm"}, no_clipping=Code("float('inf')")),
    )
