"""Which matrices the built-in trainer quantises under a low precision, and why the others stay in BF16."""

from collections import defaultdict

from autotune.schema.cluster import Cluster
from autotune.schema.formats import bits_of, format_of
from autotune.schema.model import Linear, Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Precision, Recipe, Scaling

FLOPS_PER_WEIGHT = 6  # of a token, in the three matmuls
SENSITIVE = "most sensitive to error"


def matrices(model: Model) -> dict[str, Linear]:
    """Those that may be quantised, by their path in the trainer's layer."""
    hidden, found = model.hidden, {}
    found["attention.query"] = Linear(model.q_lora_rank or hidden, model.query_width, "outputs")
    if model.kv_lora_rank:
        latents = {"query_latent": model.q_lora_rank, "key_value_latent": model.kv_lora_rank}
        for name, width in {**latents, "rope_key": model.rope_head_dim}.items():
            found |= {f"attention.{name}": Linear(hidden, width, "none")} if width else {}
        found["attention.key_value"] = Linear(
            model.kv_lora_rank, 2 * model.heads * model.head_dim, "outputs"
        )
    else:
        found |= dict.fromkeys(
            ["attention.key", "attention.value"], Linear(hidden, model.kv_width, "outputs")
        )
    found["attention.out"] = Linear(model.heads * model.head_dim, hidden, "inputs")
    dense_width = model.ffn_hidden * (model.expert_layers < model.layers)
    for mlp, width in (
        ("mlp", dense_width),
        ("mlp.shared", model.shared_expert_ffn_hidden * bool(model.experts)),
    ):
        if width:
            found |= {
                f"{mlp}.{name}": Linear(hidden, width, "outputs")
                for name in ("gate", "up")[-model.mlp_inputs :]
            }
            found[f"{mlp}.down"] = Linear(width, hidden, "inputs")
    return found | (
        {"experts": Linear(hidden, model.expert_ffn_hidden, "outputs")} if model.experts else {}
    )


def passed_over(
    problem: Problem, tp: int, ep: int, precision: Precision, scaling: Scaling | None
) -> dict[str, str]:
    """The matrices that stay in BF16 in every layer, each with the reason."""
    if (low := format_of(precision, scaling)) is None:
        return {}
    reasons, small = {}, {}
    everything = matrices(problem.model)
    for name, (inputs, outputs, split) in everything.items():
        ranks = max(1, tp // ep) if name == "experts" else tp
        inputs, outputs = (
            inputs // (ranks if split == "inputs" else 1),
            outputs // (ranks if split == "outputs" else 1),
        )
        if inputs % low.multiple or outputs % low.multiple:
            reasons[name] = f"a rank's sides are not multiples of {low.multiple}"
        elif split == "none" and tp > 1 and bits_of(precision) == 4:
            reasons[name] = "tp repeats them, and each rank would round their gradients differently"
        elif inputs * outputs / (inputs + outputs) < _break_even(
            problem.cluster, precision, scaling
        ):
            small[name] = "too small to win back their casts"
    # Where nothing would gain, the format still runs as it was asked for, and its time shows the loss.
    return reasons if len(reasons) + len(small) == len(everything) else reasons | small


def _break_even(cluster: Cluster, precision: Precision, scaling: Scaling | None) -> float:
    """A token's matmuls grow with inputs x outputs and its casts with inputs + outputs. This ratio pays for them."""
    low, wide_rate, rate = (
        format_of(precision, scaling),
        *map(cluster.peak_flops_per_s, ("bf16", precision)),
    )
    if not (low and wide_rate and rate and rate > wide_rate and cluster.memory_gb_per_s):
        return 0
    return (
        low.cast_bytes
        / (cluster.memory_gb_per_s * 1e9)
        / (FLOPS_PER_WEIGHT * (1 / wide_rate - 1 / rate))
    )


def kept_in_bf16(problem: Problem, recipe: Recipe) -> dict[str, list[str]]:
    """All that a result lists, by reason. Empty for 16 bits and more."""
    if recipe.precision not in LOW_PRECISIONS:
        return {}
    kept: dict[str, list[str]] = defaultdict(list)
    kept[SENSITIVE] = ["head", *["router"] * bool(problem.model.experts)]
    for name, reason in passed_over(
        problem, recipe.tp, recipe.ep, recipe.precision, recipe.scaling
    ).items():
        kept[reason].append(name)
    if count := recipe.bf16_last_layers:
        layers = problem.model.layers
        kept[f"recipe.bf16_last_layers={count}"] = [
            f"layer {number}" for number in range(layers - count, layers)
        ]
    return dict(kept)
