"""The models and jobs that an export cannot describe to its framework, whatever the recipe."""

from collections.abc import Callable, Mapping

from autotune.schema.adapters import TARGET_ALIASES, adapted, target_name
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem

Lacking = Mapping[str, object]
"""Settings in words, each with a true value if the problem has it."""


def inexpressible(problem: Problem, target: str) -> list[str]:
    """Return the settings of the model and the job that an export to the target has no words for."""
    if target not in LACKING_BY_TARGET:
        return []
    return [setting for setting, is_set in LACKING_BY_TARGET[target](problem).items() if is_set]


def check_expressible(problem: Problem, target: str) -> None:
    if settings := inexpressible(problem, target):
        raise BadInput(
            f"An export to {target} cannot express {', or '.join(settings)}. Choose another framework."
        )


def _megatron(problem: Problem) -> Lacking:
    model = problem.model
    gated = model.activation in ("silu", "clamped_swiglu")
    # Only the kernel that also adds the bias has the tanh form.
    plain = model.activation == "gelu" or (model.activation == "gelu_tanh" and model.mlp_bias)
    return {
        f"job.adapter={problem.job.adapter}": problem.job.adapter != "none",
        f"model.activation={model.activation} in this MLP": not (
            gated if model.gated_mlp else plain
        ),
        "model.post_norms": model.post_norms,
        "model.qk_norm=full_width": model.qk_norm == "full_width",
        "model.qk_norm with latent attention": model.kv_lora_rank and model.qk_norm != "none",
        "this mix of biases": model.out_bias != model.mlp_bias
        or (model.mlp_bias and not model.qkv_bias),
        "a sigmoid router without model.normalized_routing": model.router == "sigmoid"
        and not model.normalized_routing,
    }


def _torchtitan(problem: Problem) -> Lacking:
    model, as_qwen = problem.model, problem.model.qk_norm == "per_head"
    routes_plainly = (
        as_qwen
        and model.router == "softmax"
        and model.normalized_routing
        and model.routing_scale == 1
    )
    return {
        f"job.adapter={problem.job.adapter}": problem.job.adapter != "none",
        "an MLP other than SwiGLU": not model.gated_mlp or model.activation != "silu",
        "norms other than an RMSNorm before each block": model.norm != "rmsnorm"
        or model.post_norms,
        "biases": model.qkv_bias or model.out_bias or model.mlp_bias,
        "model.learned_positions": model.learned_positions,
        "model.sliding_window": model.sliding_window and model.sliding_window < problem.job.seq_len,
        "model.attention_sinks": model.attention_sinks,
        "latent attention": model.kv_lora_rank,
        "model.qk_norm=full_width": model.qk_norm == "full_width",
        "a model.head_dim other than hidden / heads": not as_qwen
        and model.head_dim * model.heads != model.hidden,
        "experts other than Qwen 3's": model.experts
        and (
            model.shared_expert_ffn_hidden
            or model.dense_layers
            or model.routes_by_group
            or not routes_plainly
        ),
    }


def _transformers(problem: Problem) -> Lacking:
    model, job = problem.model, problem.job
    # peft's "all-linear" needs no names, but does not reach experts.
    if job.adapter == "none" or not (job.lora_targets or model.experts):
        return {}
    names = dict.fromkeys(map(target_name, adapted(model, job)))
    unnamed = [
        name for name in names if name not in TARGET_ALIASES.values() or model.learned_positions
    ]
    return {f"adapters on this model's {', '.join(unnamed)}": unnamed}


LACKING_BY_TARGET: dict[str, Callable[[Problem], Lacking]] = {
    "megatron": _megatron,
    "torchtitan": _torchtitan,
    "transformers": _transformers,
}
