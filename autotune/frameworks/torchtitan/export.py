"""Torchtitan's recipe: a Python module that builds the model from its Llama 3 or Qwen 3 layers."""

from collections.abc import Iterator
from textwrap import indent

from autotune.frameworks.expressible import check_expressible
from autotune.frameworks.launch import YOURS, Launch, batches, slug, steps_of, torchrun
from autotune.schema.environment import ALLOCATOR_VARIABLE, EXPANDABLE_SEGMENTS
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Recipe
from autotune.schema.run import Run
from autotune.schema.strategies import ADAM_BETAS

MODULE = "tuned_recipe"
SCHEDULES = {
    "1f1b": "1F1B",
    "gpipe": "GPipe",
    "interleaved": "Interleaved1F1B",
    "zero_bubble": "InterleavedZeroBubble",
}
RECOMPUTE = {"none": "None", "selective": "SelectiveAC.Config()", "full": "FullAC.Config()"}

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
    """An argument that is written as it is."""

    def __repr__(self) -> str:
        return str(self)


def export(run: Run) -> Launch:
    problem, recipe, model = run.problem, run.recipe, run.problem.model
    check_expressible(problem, "torchtitan")
    family = "qwen3" if model.qk_norm == "per_head" else "llama3"
    conversions = (
        f"spec.model = {each}.build().convert(spec.model)\n" for each in _converters(model, recipe)
    )
    module = TEMPLATE.format(
        family=family,
        flavor=slug(model.name),
        model=indent(_model(model, family, problem.job.seq_len), "    ").lstrip(),
        norm_eps=model.norm_eps,
        conversions=indent("".join(conversions), "    "),
        trainer=indent(_trainer(problem, recipe), "    ").lstrip(),
    )
    changes = [
        YOURS,
        f"If your checkpoint scales RoPE, set that in {MODULE}.py.",
    ]
    if model.experts:
        changes.append(
            "It balances the experts with a bias, by load_balance_coeff=0.001. Set your own."
        )
    if problem.job.padded:
        changes.append(f"Its loader packs sequences. Give it one that yields {batches(problem)}.")
    return Launch(
        command=[
            *torchrun(problem.cluster),
            ["-m", "torchtitan.train", "--module", MODULE, "--config", "tuned"],
        ],
        example="--hf-assets-path TOKENIZER_FOLDER --dataloader.dataset c4 --training.steps 20",
        files={f"{MODULE}.py": module},
        config=f"{MODULE}.py",
        is_imported=True,
        environment={ALLOCATOR_VARIABLE: EXPANDABLE_SEGMENTS},
        changes=changes,
    )


def logging_every_step(launch: Launch) -> Launch:
    return launch.with_flags({"metrics.log-freq": 1})


def _call(name: str, **arguments: object) -> Code:
    """None is left out. One argument a line, unless they are few."""
    words = [f"{key}={value!r}" for key, value in arguments.items() if value is not None]
    if len(line := ", ".join(words)) <= 70 and "\n" not in line:
        return Code(f"{name}({line})")
    return Code(f"{name}(\n" + indent("".join(f"{word},\n" for word in words), "    ") + ")")


def _model(model: Model, family: str, seq_len: int) -> Code:
    as_qwen, hidden = family == "qwen3", model.hidden
    rope = "CosSinRoPE.Config" if as_qwen else "ComplexRoPE.Config"
    mlp: dict[str, object] = {"hidden_dim": model.ffn_hidden}
    if model.experts:
        mlp = {"moe_hidden_dim": model.expert_ffn_hidden, "num_experts": model.experts}
        mlp |= {"top_k": model.experts_per_token, "moe_comm_backend": "standard"}
    layers = _call(
        f"{family}._build_{family}{'_moe' * bool(model.experts)}_layers",
        n_layers=model.layers,
        dim=hidden,
        n_heads=model.heads,
        n_kv_heads=model.kv_heads,
        head_dim=model.head_dim if as_qwen else None,
        **mlp,
        rope=_call(rope, dim=model.head_dim, max_seq_len=seq_len, theta=model.rope_theta),
        attn_backend="flex",
    )
    table_init = Code(f"{family}._EMBEDDING{'_SKIP' * model.tied_embeddings}_INIT")
    head_init = Code("qwen3._LINEAR_INIT" if as_qwen else f"llama3._output_linear_init({hidden})")
    return _call(
        f"{family}.{family.capitalize()}Model.Config",
        dim=hidden,
        vocab_size=model.vocab,
        enable_weight_tying=model.tied_embeddings,
        tok_embeddings=_call(
            "Embedding.Config",
            num_embeddings=model.vocab,
            embedding_dim=hidden,
            param_init=table_init,
        ),
        layers=layers,
        norm=_call(
            "RMSNorm.Config", normalized_shape=hidden, param_init=Code(f"{family}._NORM_INIT")
        ),
        lm_head=_call(
            "Linear.Config", in_features=hidden, out_features=model.vocab, param_init=head_init
        ),
    )


def _converters(model: Model, recipe: Recipe) -> Iterator[Code]:
    """The head, the routers and the last layers stay in BF16."""
    if recipe.precision not in LOW_PRECISIONS:
        return
    quantised = model.layers - recipe.bf16_last_layers
    if recipe.precision == "fp8":
        kept = [
            "lm_head",
            "router",
            *(f"layers.{layer}." for layer in range(quantised, model.layers)),
        ]
        name, chosen = "Float8", {"recipe_name": "rowwise", "filter_fqns": kept}
    else:
        paths = Code(
            f"[f'layers.{{i}}.{'attention' * bool(model.experts)}' for i in range({quantised})]"
        )
        name, chosen = recipe.precision.upper(), {"fqns": paths}
    yield _call(
        f"quantization.{name}LinearConverter.Config", **chosen, model_compile_enabled=recipe.compile
    )
    if model.experts:
        yield _call(
            f"quantization.{name}GroupedExpertsConverter.Config",
            model_compile_enabled=recipe.compile,
        )


def _trainer(problem: Problem, recipe: Recipe) -> Code:
    job = problem.job
    loss = _call("CrossEntropyLoss.Config", global_vocab_size=problem.model.vocab)
    training = _call(
        "TrainingConfig",
        seq_len=job.seq_len,
        global_batch_size=job.global_batch,
        # A pipeline takes all of a step's micro-batches at once.
        local_batch_size=job.global_batch // problem.dp(recipe)
        if recipe.pp > 1
        else recipe.micro_batch,
        steps=steps_of(problem),
        max_norm=job.grad_clip or Code("float('inf')"),
        mixed_precision_param="float32" if recipe.precision == "fp32" else "bfloat16",
        enable_cpu_offload=recipe.steps_on_host,
        disable_cuda_graphs=True,  # their memory is not priced
    )
    return _call(
        "Trainer.Config",
        model_spec=Code("model_spec()"),
        dataloader=_call("HuggingFaceTextDataLoader.Config", dataset="c4_test"),
        optimizer=_call("default_adamw", lr=job.learning_rate, betas=ADAM_BETAS, eps=job.adam_eps),
        loss=_call("ChunkedLossWrapper.Config", loss_fn=loss) if recipe.fused_loss else loss,
        training=training,
        parallelism=_parallelism(problem, recipe),
        activation_checkpoint=Code(RECOMPUTE[recipe.recompute]),
        compile=_call(
            "CompileConfig", enable=recipe.compile, enable_async_tensor_parallel=recipe.tp_overlap
        ),
        debug=_call("DebugConfig", seed=job.seed),
    )


def _parallelism(problem: Problem, recipe: Recipe) -> Code:
    dp, piped = problem.dp(recipe), recipe.pp > 1
    shards = (recipe.shard_group // recipe.cp if recipe.shard_group else dp) if recipe.zero else 1
    return _call(
        "ParallelismConfig",
        data_parallel_replicate_degree=dp // shards,
        data_parallel_shard_degree=shards,
        fsdp_reshard_after_forward="default" if recipe.zero == 3 else "never",
        tensor_parallel_degree=recipe.tp,
        enable_sequence_parallel=recipe.sequence_parallel,
        context_parallel_degree=recipe.cp,
        expert_parallel_degree=recipe.ep,
        pipeline_parallel_degree=recipe.pp,
        pipeline_parallel_schedule=SCHEDULES[recipe.pp_schedule] if piped else None,
        pipeline_parallel_microbatch_size=recipe.micro_batch if piped else None,
        module_fqns_per_model_part=_chunks(problem.chunks(recipe, "blocks")) if piped else None,
    )


def _chunks(chunks: tuple[range, ...]) -> Code:
    """Its own setting, the layers for each stage, cannot give every count of chunks."""
    names = [[f"layers.{layer}" for layer in chunk] for chunk in chunks]
    names[0].insert(0, "tok_embeddings")
    names[-1] += ["norm", "lm_head"]
    return Code("[\n" + "".join(f"    {chunk!r},\n" for chunk in names) + "]")
