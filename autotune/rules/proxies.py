"""What a trace can stand in for, and which slices a recipe's time is put together from."""

from dataclasses import replace

from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.problem import Problem
from autotune.schema.readings import LayerKind
from autotune.schema.recipe import LOW_PRECISIONS, MATRIX_OPTIMIZERS, Recipe

# The first micro-batch gathers and the last one reduces. All between them are alike.
PROXY_MICRO_BATCHES = 3
SLICE_LAYERS = 3  # at the least


def trainer_chunks(problem: Problem, recipe: Recipe) -> tuple[range, ...]:
    """Return the numbers of the layers in each chunk of the built-in trainer's pipeline."""
    return problem.chunks(recipe, "flops")


def without_backward(problem: Problem, recipe: Recipe) -> str | None:
    """Return the technique whose step has no backward pass, by which proxies find their way."""
    if problem.technique_cost(recipe.technique).has_backward:
        return None
    return f"technique={recipe.technique}, whose step has no backward pass"


def untraceable(problem: Problem, recipe: Recipe) -> str | None:
    """Return the setting that a trace cannot follow, with the reason, if there is one."""
    if reason := without_backward(problem, recipe):
        return reason
    if recipe.compile:
        return "compile=true, since the compiler plans its own buffers"
    if recipe.attention_kernel == "flex":
        return "attention_kernel=flex, which is compiled"
    if recipe.attention_kernel == "cudnn" and problem.model.kv_lora_rank:
        return "attention_kernel=cudnn with MLA, whose narrow values no CPU kernel takes"
    if recipe.optimizer.endswith("8bit"):
        return f"optimizer={recipe.optimizer}, whose step torchao compiles"
    if problem.trials_in_transformers:
        return _untraceable_in_transformers(problem, recipe)
    if recipe.balanced_muon:
        return "balanced_muon=true, which gives each rank other matrices"
    if recipe.optimizer in MATRIX_OPTIMIZERS and recipe.zero == 1:
        return f"optimizer={recipe.optimizer} with zero=1, which deals its matrices out unevenly"
    if recipe.token_rounding:
        return "token_rounding=true, whose shapes depend on the router's scores"
    if problem.model.experts and problem.job.expert_imbalance is None:
        return "job.expert_imbalance=null, which leaves the shapes to the router's scores"
    return None


def _untraceable_in_transformers(problem: Problem, recipe: Recipe) -> str | None:
    job = problem.job
    reasons = {
        "job.task=grpo, which samples its tokens": job.task == "grpo",
        "job.precompute_reference=true, which stores its scores": job.precompute_reference,
        "job.adapter=qlora, whose kernels bitsandbytes calls itself": job.adapter == "qlora",
        f"offload={recipe.offload}, since FSDP needs a GPU for it": recipe.offload != "none",
        f"optimizer={recipe.optimizer}, which needs values": recipe.optimizer != "adamw",
        f"attention_kernel={recipe.attention_kernel}, which needs a GPU": (
            recipe.attention_kernel in NAMED_KERNELS
        ),
        f"precision={recipe.precision}, which Accelerate has only on a GPU": (
            recipe.precision not in ("fp32", "bf16")
        ),
        "Liger's kernels, which need a GPU": (
            recipe.fused_norm or (recipe.fused_loss and job.task == "lm")
        ),
        "FlashAttention on packed rows, which needs a GPU": (
            job.packing and recipe.attention_kernel != "math"
        ),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _kinds_in_transformers(problem: Problem, recipe: Recipe) -> list[LayerKind]:
    layers = problem.workload.stack.layers
    distinct = list(dict.fromkeys(layers))
    plain = LayerKind(
        sparse=False, windowed=False, quantised=False, recomputed=recipe.recompute != "none"
    )
    return [plain._replace(variant=distinct.index(layer)) for layer in layers]


def layer_kinds(problem: Problem, recipe: Recipe) -> list[LayerKind]:
    """Return the kind of each layer, as trials run it under this recipe."""
    if problem.trials_in_transformers:
        return _kinds_in_transformers(problem, recipe)
    model, seq_len = problem.model, problem.job.seq_len
    quantised_layers = 0
    if recipe.precision in LOW_PRECISIONS:
        quantised_layers = model.layers - recipe.bf16_last_layers
    kinds = []
    chunks = trainer_chunks(problem, recipe)
    for chunk, recomputed in zip(chunks, problem.recomputed(recipe, "flops"), strict=True):
        for number in chunk:
            kind = LayerKind(
                sparse=model.experts > 0 and number >= model.dense_layers,
                windowed=(model.window_of(number) or seq_len) < seq_len,
                quantised=number < quantised_layers,
                recomputed=number in recomputed,
            )
            kinds.append(kind)
    return kinds


def slices_of(problem: Problem, recipe: Recipe) -> list[Recipe]:
    """Return the recipes of the slices that this recipe's time is projected from.

    A slice has no schedule and no overlap, and recomputes all of its layers or none. So many
    recipes share one.
    """
    simplified = replace(recipe, vpp=1, pp_schedule="1f1b", tp_overlap=False, recompute_share=1.0)
    simplified = replace(simplified, stage_layers=None, stage_recompute=None)
    needed = dict.fromkeys(kind.recomputed for kind in layer_kinds(problem, recipe))
    return [
        simplified if recomputed else replace(simplified, recompute="none") for recomputed in needed
    ]


def slice_layers(problem: Problem, recipe: Recipe) -> list[int]:
    """Return the layers that a slice builds: the first of each kind, then more of the commonest."""
    kinds = layer_kinds(problem, recipe)
    chosen = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    commonest = max(dict.fromkeys(kinds), key=kinds.count)
    more = [
        number for number, kind in enumerate(kinds) if kind == commonest and number not in chosen
    ]
    return sorted(chosen + more[: max(0, SLICE_LAYERS - len(chosen))])
