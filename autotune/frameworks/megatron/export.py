"""Export a run as the flags of Megatron-LM's pretrain_gpt.py, or of its pretrain_hybrid.py."""

from autotune.frameworks.blocks import TRANSFORMER_BLOCKS
from autotune.frameworks.hyperparameters import left_to_the_user, stated_values
from autotune.frameworks.kernel_package import kernel_installation
from autotune.frameworks.launch import (
    SCRIPT,
    Launch,
    describe_batches,
    flags,
    steps_of,
    tf32_environment,
    torchrun,
)
from autotune.frameworks.megatron.attention import lacks_dropout
from autotune.frameworks.megatron.experts import (
    FLEX_BACKEND,
    OVERLAP,
    dispatcher_environment,
    routing_flags,
)
from autotune.frameworks.megatron.kept import kept_environment, with_kept_flags
from autotune.frameworks.megatron.keys import CONNECTIONS, FLAGS, Flags
from autotune.frameworks.megatron.layout import layout_flags, sharding_flags, uses_fsdp
from autotune.frameworks.megatron.limits import needs_no_dropout
from autotune.frameworks.megatron.model import has_constant_weights, model_flags, positions
from autotune.frameworks.megatron.techniques import technique_flags
from autotune.schema.environment import ALLOCATOR_VARIABLE, EXPANDABLE_SEGMENTS
from autotune.schema.job import STATED_DROPOUT
from autotune.schema.layer_pattern import DELTANET, MAMBA
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.run import Run
from autotune.workload.blocks.block import Block
from autotune.workload.blocks.deltanet import GatedDeltaNet
from autotune.workload.blocks.latent_experts import LatentExperts
from autotune.workload.blocks.mamba import Mamba
from autotune.workload.blocks.multi_token import MtpProjection

WRITTEN_FIELDS = (
    *FLAGS,
    *("vpp", "pp_schedule", "offload", "zero", "shard_group", "optimizer", "balanced_muon"),
    *("stage_devices", "stage_layers", "stage_recompute"),
    *("attention_kernel", "recompute", "recompute_share"),
    *("precision", "scaling", "bf16_last_layers", "grad_dtype", "fp8_param_gather"),
    *("expert_tp", "expert_kernel", "moe_dispatcher", "moe_overlap"),
    *("sharding_backend", "sharded_loading", "dp_overlap"),
    *("recompute_modules", "loss_kernel", "cuda_graphs"),
    *("offload_share", "optimizer_state_dtype", "precision_aware_optimizer"),
)
WRITTEN_BLOCKS: tuple[type[Block], ...] = (
    *TRANSFORMER_BLOCKS,
    Mamba,
    GatedDeltaNet,
    LatentExperts,
    MtpProjection,
)
VARIED_KEYS = (
    *("layer_pattern", "attention_gate", "v_head_dim", "rope_share"),
    *("shared_expert_gate", "activation"),
)
HYPERPARAMETER_FLAGS = {"learning_rate": "lr", "adam_eps": "adam-eps", "grad_clip": "clip-grad"}
EXAMPLE_FLAGS = "--mock-data --tokenizer-type NullTokenizer --train-iters 20"
CUDA_DEFAULT_CONNECTIONS, CUDA_MOST_CONNECTIONS = "8", "32"


def export(run: Run) -> Launch:
    """Return the launch, which has no files because everything is a flag."""
    problem, recipe, model = run.problem, run.recipe, run.problem.model
    values = model_flags(model, problem.job.seq_len) | training_flags(problem, recipe)
    values = with_kept_flags(values, run.kept, recipe)
    example = f"pretrain_{'hybrid' if model.layer_pattern else 'gpt'}.py {EXAMPLE_FLAGS}"
    return Launch(
        command=[*torchrun(problem.cluster), [SCRIPT], *flags(values)],
        example=example if problem.job.states("learning_rate") else f"{example} --lr YOUR_RATE",
        environment=environment(problem, recipe, values),
        changes=_changes(problem, recipe, values),
        warnings=model_warnings(model),
    )


def training_flags(problem: Problem, recipe: Recipe) -> Flags:
    """Return all the flags but those of the architecture."""
    values = {**_dropout(problem, recipe), **_job(problem), **recipe_flags(problem, recipe)}
    if problem.model.experts:
        values |= routing_flags(problem.cluster, recipe)
    return values


def recipe_flags(problem: Problem, recipe: Recipe) -> Flags:
    """Return the flags that depend on the recipe."""
    return {
        **layout_flags(problem, recipe),
        **sharding_flags(problem, recipe),
        **technique_flags(problem, recipe),
    }


def environment(problem: Problem, recipe: Recipe, values: Flags) -> dict[str, str]:
    """Return the variables that a recipe with these flags needs."""
    variables = {CONNECTIONS: connections(recipe, values)}
    if problem.framework.expandable_segments:
        variables[ALLOCATOR_VARIABLE] = EXPANDABLE_SEGMENTS
    return {
        **variables,
        **graph_environment(values),
        **dispatcher_environment(problem.cluster, recipe, values),
        **tf32_environment(problem.job),
        **kept_environment(values),
    }


def connections(recipe: Recipe, values: Flags) -> str:
    """Return CUDA_DEVICE_MAX_CONNECTIONS for a recipe with these flags.

    tp and cp need one connection. FSDP refuses that, and it would undo the overlap of ep.
    """
    if values.get(OVERLAP):
        return CUDA_MOST_CONNECTIONS
    needs_one = recipe.tp * recipe.cp > 1 and not uses_fsdp(recipe)
    return "1" if needs_one else CUDA_DEFAULT_CONNECTIONS


def graph_environment(values: Flags) -> dict[str, str]:
    """Return the variable without which Megatron refuses graphs beside expandable segments."""
    has_graphs = values.get("cuda-graph-impl") == "transformer_engine"
    return {"NCCL_GRAPH_REGISTER": "0"} if has_graphs else {}


def packages_to_install(problem: Problem, recipe: Recipe, values: Flags) -> list[str]:
    """Return a sentence for each package that the run needs besides Megatron's usual ones."""
    sentences = kernel_installation(problem, recipe)
    if recipe.moe_dispatcher not in ("alltoall", "allgather"):
        package = "DeepEP's hybrid-ep branch" if values[FLEX_BACKEND] == "hybridep" else "DeepEP"
        sentences.append(f"Install {package} for recipe.moe_dispatcher={recipe.moe_dispatcher}.")
    if values.get("cross-entropy-fusion-impl") == "te":
        sentences.append("Install Transformer Engine 2.19 or later, for its cross-entropy.")
    if recipe.optimizer == "muon":
        sentences.append("Install emerging-optimizers.")
    if problem.model.has(MAMBA):
        sentences.append("Install mamba-ssm and causal-conv1d.")
    if problem.model.has(DELTANET):
        sentences.append("Install flash-linear-attention.")
    return sentences


def model_warnings(model: Model) -> list[str]:
    """Return how the exported model differs from the stated one."""
    if not has_constant_weights(model):
        return []
    return [
        "Megatron cannot normalise the weight of a token's only expert, so it is exported as "
        "model.normalized_routing=false."
    ]


def _changes(problem: Problem, recipe: Recipe, values: Flags) -> list[str]:
    job = problem.job
    writes_dropout = "hidden-dropout" in values
    changes = [left_to_the_user(job, writes_dropout=writes_dropout)]
    if not writes_dropout:
        changes.append(
            "Its --attention-dropout and --hidden-dropout default to 0.1. The estimate is for 0, "
            "which model.dropout=0 writes."
        )
    changes += packages_to_install(problem, recipe, values)
    if not job.states("learning_rate"):
        changes.append("Add --lr, without which it does not start.")
    if job.states("seed") and not job.seed:
        changes.append("Add another --seed, since it refuses job.seed=0.")
    if recipe.optimizer == "muon":
        changes.append("Set Muon's momentum. Trials use --muon-momentum 0.95 --muon-nesterov.")
    if job.lengths:
        changes.append(f"Feed it {describe_batches(problem)}.")
    if positions(problem.model) == "rope":
        changes.append("If your checkpoint scales RoPE, add its flags, such as --use-rope-scaling.")
    if problem.model.experts:
        changes.append("Add your load balancing, such as --moe-aux-loss-coeff.")
    return changes


def _dropout(problem: Problem, recipe: Recipe) -> Flags:
    """Return the dropouts, unless the user has said nothing and the recipe suits any."""
    dropout = problem.model.dropout
    is_needed = lacks_dropout(problem.model, recipe.attention_kernel) or needs_no_dropout(
        recipe.recompute, recipe.recompute_modules, recipe.moe_overlap, recipe.cuda_graphs
    )
    if not (dropout or is_needed or STATED_DROPOUT in problem.job.stated):
        return {}
    return {"attention-dropout": dropout, "hidden-dropout": dropout}


def _job(problem: Problem) -> Flags:
    job = problem.job
    return {
        "seq-length": job.seq_len,
        "global-batch-size": job.global_batch,
        "train-iters": steps_of(problem),
        **stated_values(job, HYPERPARAMETER_FLAGS),
        "seed": job.seed or None,  # Megatron refuses 0
        # The attention kernels mask for themselves. The loader's mask has seq_len^2 elements.
        "no-create-attention-mask-in-dataloader": True,
    }
