"""Export a run as a torchtitan module, which builds the model from Llama 3's or Qwen 3's layers."""

from collections.abc import Iterator
from textwrap import indent

from autotune.frameworks.hyperparameters import left_to_the_user, stated_values
from autotune.frameworks.launch import (
    Launch,
    describe_batches,
    slug,
    steps_of,
    tf32_environment,
    torchrun,
)
from autotune.frameworks.torchtitan.keys import (
    DISPATCHER_BACKENDS,
    MODULES_BY_CHUNK,
    RECOMPUTE_CLASSES,
    local_batch_size,
    recipe_keys,
)
from autotune.frameworks.torchtitan.limits import family_of
from autotune.schema.environment import ALLOCATOR_VARIABLE, EXPANDABLE_SEGMENTS
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Recipe
from autotune.schema.run import Run

MODULE = "tuned_recipe"
WRITTEN_FIELDS = (
    *("tp", "cp", "pp", "micro_batch", "vpp", "pp_schedule", "ep"),
    *("sequence_parallel", "tp_overlap", "offload", "zero", "shard_group"),
    *("recompute", "fused_loss", "compile", "precision", "scaling", "bf16_last_layers"),
    *("moe_dispatcher", "sharding_backend", "loss_kernel", "cuda_graphs"),
)
LONGEST_ONE_LINE_ARGUMENTS = 70  # characters
RECOMPUTE = {mode: f"{name}.Config()" for mode, name in RECOMPUTE_CLASSES.items()} | {
    "none": "None"
}

TEMPLATE = '''"""A recipe for torchtitan 0.3, written by autotune."""

from torchtitan.components import quantization
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optimizer import default_adamw
from torchtitan.config import CompileConfig, DebugConfig, ParallelismConfig, TrainingConfig
from torchtitan.distributed.activation_checkpoint import FullAC, SelectiveAC
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataLoader
from torchtitan.models import {family}
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm
from torchtitan.trainer import Trainer


def model_spec():
    spec = {family}.model_registry("debugmodel")  # for its functions; the model is replaced
    spec.flavor = {flavor!r}
    spec.model = {model}
    for _, norm, _, _ in spec.model.traverse(RMSNorm.Config):
        norm.eps = {norm_eps!r}
{conversions}    return spec


def tuned():
    return {trainer}
'''


class Code(str):
    """This argument is Python source, so it is written without quotes."""

    def __repr__(self) -> str:
        return str(self)


def export(run: Run) -> Launch:
    """Return the launch, whose one file is a config module for torchtitan.train."""
    problem = run.problem
    changes = [
        left_to_the_user(problem.job),
        f"{MODULE}.py takes the place of your config, so what it lacks has torchtitan's default.",
        f"If your checkpoint scales RoPE, set that in {MODULE}.py.",
    ]
    if problem.model.experts:
        changes.append(
            "It balances the experts with a bias, by load_balance_coeff=0.001. Set your own."
        )
    if run.recipe.moe_dispatcher != "alltoall":
        changes.append(f"Install DeepEP for recipe.moe_dispatcher={run.recipe.moe_dispatcher}.")
    if problem.job.padded:
        changes.append(
            f"Its loader packs sequences. Give it one that yields {describe_batches(problem)}."
        )
    return Launch(
        command=[
            *torchrun(problem.cluster),
            ["-m", "torchtitan.train", "--module", MODULE, "--config", "tuned"],
        ],
        example="--hf-assets-path TOKENIZER_FOLDER --dataloader.dataset c4 --training.steps 20",
        files={f"{MODULE}.py": _module(problem, run.recipe)},
        config=f"{MODULE}.py",
        is_imported=True,
        environment={ALLOCATOR_VARIABLE: EXPANDABLE_SEGMENTS, **tf32_environment(problem.job)},
        changes=changes,
    )


def _module(problem: Problem, recipe: Recipe) -> str:
    model = problem.model
    conversions = [
        f"spec.model = {converter}.build().convert(spec.model)\n"
        for converter in _converters(model, recipe)
    ]
    return TEMPLATE.format(
        family=family_of(model),
        flavor=slug(model.name),
        model=indent(_model(model, problem.job.seq_len, recipe), "    ").lstrip(),
        norm_eps=model.norm_eps,
        conversions=indent("".join(conversions), "    "),
        trainer=indent(_trainer(problem, recipe), "    ").lstrip(),
    )


def _call(name: str, **arguments: object) -> Code:
    """Return the source of a call, without the arguments that are None."""
    words = [f"{key}={value!r}" for key, value in arguments.items() if value is not None]
    one_line = ", ".join(words)
    if len(one_line) <= LONGEST_ONE_LINE_ARGUMENTS and "\n" not in one_line:
        return Code(f"{name}({one_line})")
    lines = "".join(f"{word},\n" for word in words)
    return Code(f"{name}(\n{indent(lines, '    ')})")


def _model(model: Model, seq_len: int, recipe: Recipe) -> Code:
    family, hidden = family_of(model), model.hidden
    embedding_init = "_EMBEDDING_SKIP_INIT" if model.tied_embeddings else "_EMBEDDING_INIT"
    head_init = "_LINEAR_INIT" if family == "qwen3" else f"_output_linear_init({hidden})"
    return _call(
        f"{family}.{family.capitalize()}Model.Config",
        dim=hidden,
        vocab_size=model.vocab,
        enable_weight_tying=model.tied_embeddings,
        tok_embeddings=_call(
            "Embedding.Config",
            num_embeddings=model.vocab,
            embedding_dim=hidden,
            param_init=Code(f"{family}.{embedding_init}"),
        ),
        layers=_layers(model, seq_len, recipe),
        norm=_call(
            "RMSNorm.Config", normalized_shape=hidden, param_init=Code(f"{family}._NORM_INIT")
        ),
        lm_head=_call(
            "Linear.Config",
            in_features=hidden,
            out_features=model.vocab,
            param_init=Code(f"{family}.{head_init}"),
        ),
    )


def _layers(model: Model, seq_len: int, recipe: Recipe) -> Code:
    family = family_of(model)
    mlp: dict[str, object]
    if model.experts:
        builder = f"_build_{family}_moe_layers"
        mlp = {
            "moe_hidden_dim": model.expert_ffn_hidden,
            "num_experts": model.experts,
            "top_k": model.experts_per_token,
            "moe_comm_backend": DISPATCHER_BACKENDS[recipe.moe_dispatcher],
        }
    else:
        builder = f"_build_{family}_layers"
        mlp = {"hidden_dim": model.ffn_hidden}
    rope = "CosSinRoPE.Config" if family == "qwen3" else "ComplexRoPE.Config"
    return _call(
        f"{family}.{builder}",
        n_layers=model.layers,
        dim=model.hidden,
        n_heads=model.heads,
        n_kv_heads=model.kv_heads,
        head_dim=model.head_dim if family == "qwen3" else None,
        **mlp,
        rope=_call(rope, dim=model.head_dim, max_seq_len=seq_len, theta=model.rope_theta),
        attn_backend="flex",
    )


def _converters(model: Model, recipe: Recipe) -> Iterator[Code]:
    """Yield what quantises the model. The head, the routers and the last layers stay in BF16."""
    if recipe.precision not in LOW_PRECISIONS:
        return
    quantised_layers = model.layers - recipe.bf16_last_layers
    settings: dict[str, object]
    if recipe.precision == "fp8":
        last_layers = [f"layers.{layer}." for layer in range(quantised_layers, model.layers)]
        prefix = "quantization.Float8"
        settings = {"recipe_name": "rowwise", "filter_fqns": ["lm_head", "router", *last_layers]}
    else:
        part = "attention" if model.experts else ""
        prefix = f"quantization.{recipe.precision.upper()}"
        settings = {"fqns": Code(f"[f'layers.{{i}}.{part}' for i in range({quantised_layers})]")}
    yield _call(f"{prefix}LinearConverter.Config", **settings, model_compile_enabled=recipe.compile)
    if model.experts:
        yield _call(f"{prefix}GroupedExpertsConverter.Config", model_compile_enabled=recipe.compile)


def _trainer(problem: Problem, recipe: Recipe) -> Code:
    job = problem.job
    loss = _call("CrossEntropyLoss.Config", global_vocab_size=problem.model.vocab)
    training = _call(
        "TrainingConfig",
        seq_len=job.seq_len,
        global_batch_size=job.global_batch,
        local_batch_size=local_batch_size(problem, recipe),
        steps=steps_of(problem),
        **stated_values(job, {"grad_clip": "max_norm"}, no_clipping=Code("float('inf')")),
        mixed_precision_param="float32" if recipe.precision == "fp32" else "bfloat16",
        enable_cpu_offload=recipe.steps_on_host,
        disable_cuda_graphs=not recipe.cuda_graphs,
    )
    return _call(
        "Trainer.Config",
        model_spec=Code("model_spec()"),
        dataloader=_call("HuggingFaceTextDataLoader.Config", dataset="c4_test"),
        optimizer=_call(
            "default_adamw", **stated_values(job, {"learning_rate": "lr", "adam_eps": "eps"})
        ),
        loss=_call("ChunkedLossWrapper.Config", loss_fn=loss) if recipe.fused_loss else loss,
        training=training,
        parallelism=_parallelism(problem, recipe),
        activation_checkpoint=Code(RECOMPUTE[recipe.recompute]),
        compile=_call(
            "CompileConfig", enable=recipe.compile, enable_async_tensor_parallel=recipe.tp_overlap
        ),
        debug=_call("DebugConfig", **stated_values(job, {"seed": "seed"})),
    )


def _parallelism(problem: Problem, recipe: Recipe) -> Code:
    values = recipe_keys(problem, recipe)
    if recipe.pp > 1:
        values[MODULES_BY_CHUNK] = _modules_by_chunk(problem, recipe)
    prefix = "parallelism."
    own = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
    return _call("ParallelismConfig", **own)


def _modules_by_chunk(problem: Problem, recipe: Recipe) -> Code:
    """Name each chunk's modules, since a count of layers per stage cannot give every split."""
    chunks = problem.chunks(recipe, "blocks")
    names = [[f"layers.{layer}" for layer in chunk] for chunk in chunks]
    names[0].insert(0, "tok_embeddings")
    names[-1] += ["norm", "lm_head"]
    return Code("[\n" + "".join(f"    {chunk!r},\n" for chunk in names) + "]")
