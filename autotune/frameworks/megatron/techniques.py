"""These flags choose Megatron's kernels and formats, and what it recomputes or offloads."""

from autotune.frameworks.megatron.attention import attention_flags
from autotune.frameworks.megatron.hybrid import layers_in_megatron
from autotune.frameworks.megatron.keys import FLAGS, Flags
from autotune.frameworks.megatron.limits import selective_modules
from autotune.schema.formats import computing_format
from autotune.schema.layer_pattern import MAMBA
from autotune.schema.model import Model
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

LOW_PRECISION_FLAGS: dict[str, Flags] = {
    "fp8-tensorwise": {"fp8-format": "hybrid", "fp8-recipe": "tensorwise"},
    "fp8-blockwise": {"fp8-format": "e4m3", "fp8-recipe": "blockwise"},
    "mxfp8": {"fp8-format": "e4m3", "fp8-recipe": "mxfp8"},
    "nvfp4": {"fp4-format": "e2m1", "fp4-recipe": "nvfp4"},
}


def technique_flags(problem: Problem, recipe: Recipe) -> Flags:
    """Return the flags of all but the layout and the sharding."""
    model = problem.model
    return {
        **_kernels(recipe),
        **_offload(model, recipe),
        **_optimizer_state(recipe),
        **_recompute(problem, recipe),
        **_precision(model, recipe),
        **_cuda_graphs(model, recipe),
    }


def _kernels(recipe: Recipe) -> Flags:
    values: Flags = {FLAGS["fused_loss"]: recipe.fused_loss, **attention_flags(recipe)}
    if recipe.fused_loss and recipe.loss_kernel == "in_place":
        values["cross-entropy-fusion-impl"] = "te"
    return values


def _offload(model: Model, recipe: Recipe) -> Flags:
    values: Flags = {}
    if "activations" in offloaded(recipe.offload):
        layers = layers_in_megatron(model, model.layers)
        share = 1 if recipe.steps_on_host else recipe.offload_share  # or it is the optimizer's
        values["cpu-offloading-num-layers"] = min(layers - 1, max(1, round(share * layers)))
    if recipe.steps_on_host:
        values["optimizer-cpu-offload"] = True
        values["optimizer-offload-fraction"] = recipe.offload_share
    return values


def _optimizer_state(recipe: Recipe) -> Flags:
    dtype = None if recipe.optimizer_state_dtype == "fp32" else recipe.optimizer_state_dtype
    return {
        # An offloaded optimizer takes the same path through Megatron's code.
        "use-precision-aware-optimizer": recipe.precision_aware_optimizer or recipe.steps_on_host,
        "exp-avg-dtype": dtype,
        "exp-avg-sq-dtype": dtype,
    }


def _recompute(problem: Problem, recipe: Recipe) -> Flags:
    model = problem.model
    if modules := selective_modules(model, recipe.recompute, recipe.recompute_modules):
        return {"recompute-granularity": "selective", "recompute-modules": modules}
    if recipe.recompute != "full":
        return {}
    if recipe.recompute_share == 1 and recipe.stage_recompute is None:
        method, layers = "uniform", 1
    else:  # so many of the first layers of every chunk
        method, layers = "block", max(map(len, problem.recomputed(recipe)))
    return {
        "recompute-granularity": "full",
        "recompute-method": method,
        "recompute-num-layers": layers_in_megatron(model, layers),
    }


def _precision(model: Model, recipe: Recipe) -> Flags:
    dtype = computing_format(recipe.precision)
    values: Flags = {
        "bf16": dtype == "bf16",
        "fp16": dtype == "fp16",
        "grad-reduce-in-bf16": recipe.grad_dtype == "bf16",
        "accumulate-allreduce-grads-in-fp32": dtype != "fp32" and recipe.grad_dtype == "fp32",
        **LOW_PRECISION_FLAGS.get(recipe.format_name, {}),
        "fp8-param-gather": recipe.fp8_param_gather,
    }
    if recipe.bf16_last_layers:
        values |= {
            "first-last-layers-bf16": True,
            "num-layers-at-start-in-bf16": 0,
            "num-layers-at-end-in-bf16": layers_in_megatron(model, recipe.bf16_last_layers),
        }
    return values


def _cuda_graphs(model: Model, recipe: Recipe) -> Flags:
    """Return the flags that capture whole layers, or else the parts whose shapes never change."""
    if not recipe.cuda_graphs:
        return {}
    values: Flags = {"cuda-graph-impl": "transformer_engine", "te-rng-tracker": True}
    if not model.experts:
        return values
    modules = ["attn", "mamba"] if model.has(MAMBA) else ["attn"]
    if "moe" not in selective_modules(model, recipe.recompute, recipe.recompute_modules):
        modules += ["moe_router", "moe_preprocess"]
    return values | {"cuda-graph-modules": modules}
