"""The sizing rules. Each sees one way in which a model or a recipe suits the hardware badly, and names fixes.

They are from Anthony et al. (arXiv 2401.14489), SonicMoE (arXiv 2512.14080), Megatron-Core's guide and the Ultra-Scale
Playbook. A rule only proposes. What it costs is the time model's to say.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from autotune.priors.kernels import TILE
from autotune.rules.recipes import divisors
from autotune.schema.formats import format_of
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

ALIGNED = 64  # elements
FAST_HEAD_SIZES = (64, 128)
LONG_SEQUENCE = 8192


@dataclass(frozen=True)
class Proposal:
    fault: str
    fix: str = ""  # in words, where the settings do not speak for themselves
    model: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)


Proposals = Iterator[Proposal]
SIZING_RULES: dict[str, Callable[[Problem, Recipe], Proposals]] = {}


def rule(check: Callable[[Problem, Recipe], Proposals]) -> Callable[[Problem, Recipe], Proposals]:
    SIZING_RULES[check.__name__] = check
    return check


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _padding(name: str, size: int, shards: int) -> Proposals:
    if size % (ALIGNED * shards):
        padded, split = (
            round_up(size, ALIGNED * shards),
            f" x tp = {ALIGNED * shards}" * (shards > 1),
        )
        fault = "odd" if size % 2 else f"not a multiple of {ALIGNED}{split}"
        yield Proposal(f"{name} {size} is {fault}", f"pad to {padded}", model={name: padded})


def _each(fault: str, name: str, values: Iterable[Any]) -> Proposals:
    return (Proposal(fault, recipe={name: value}) for value in values)


def _larger_micro_batches(problem: Problem, recipe: Recipe) -> tuple[int, ...]:
    return tuple(
        size
        for size in divisors(problem.job.global_batch // problem.dp(recipe))
        if size > recipe.micro_batch
    )[:4]


@rule
def vocab_alignment(problem: Problem, recipe: Recipe) -> Proposals:
    return _padding("vocab", problem.model.vocab, recipe.tp)


@rule
def ffn_alignment(problem: Problem, recipe: Recipe) -> Proposals:
    yield from _padding("ffn_hidden", problem.model.ffn_hidden, recipe.tp)
    yield from _padding(
        "expert_ffn_hidden", problem.model.expert_ffn_hidden, max(1, recipe.tp // recipe.ep)
    )


@rule
def hidden_alignment(problem: Problem, recipe: Recipe) -> Proposals:
    return _padding("hidden", problem.model.hidden, 1)


def other_heads(model: Model) -> Iterator[dict[str, int]]:
    """The same widths of queries, keys and values, in heads of a size that kernels are built for."""
    for size in FAST_HEAD_SIZES:
        if size != model.head_dim and model.kv_width % size == 0 and not model.kv_lora_rank:
            yield {
                "heads": model.query_width // size,
                "kv_heads": model.kv_width // size,
                "head_dim": size,
            }


@rule
def head_size(problem: Problem, recipe: Recipe) -> Proposals:
    fault = f"{problem.model.heads} heads of {problem.model.head_dim} make attention slow"
    for heads in other_heads(problem.model):
        yield Proposal(fault, f"use {heads['heads']} heads of {heads['head_dim']}", model=heads)


@rule
def wave_quantisation(problem: Problem, recipe: Recipe) -> Proposals:
    model, units = problem.model, problem.cluster.compute_units
    if not units or not model.ffn_hidden:
        return
    rows = math.ceil(recipe.micro_batch * problem.job.seq_len / recipe.cp / TILE)
    waves = rows * math.ceil(model.mlp_inputs * model.ffn_hidden / recipe.tp / TILE) / units
    width = math.floor(waves) * units // rows * TILE * recipe.tp // model.mlp_inputs
    if 0 < waves % 1 < 0.25 and 0.97 * model.ffn_hidden <= width < model.ffn_hidden:
        fault = f"the MLP's matmul takes {waves:.2f} waves of {units} tiles, so its last is nearly empty"
        yield Proposal(fault, f"trim ffn_hidden to {width}", model={"ffn_hidden": width})


@rule
def small_micro_batch(problem: Problem, recipe: Recipe) -> Proposals:
    tokens = recipe.micro_batch * problem.job.seq_len // recipe.cp
    fault = f"a micro-batch of {tokens:,} tokens leaves the device waiting, and a larger one fits"
    return _each(fault, "micro_batch", _larger_micro_batches(problem, recipe))


@rule
def tp_across_nodes(problem: Problem, recipe: Recipe) -> Proposals:
    if recipe.tp > (linked := problem.cluster.linked_devices):
        fault = f"tp={recipe.tp} leaves the {linked} devices with fast links"
        yield Proposal(fault, recipe={"tp": linked})
        yield Proposal(fault, recipe={"tp": linked, "pp": recipe.pp * recipe.tp // linked})


@rule
def tp_too_large(problem: Problem, recipe: Recipe) -> Proposals:
    if recipe.tp <= problem.cluster.linked_devices:
        yield from _each(
            f"tp={recipe.tp} is more than memory needs", "tp", divisors(recipe.tp)[:-1]
        )


@rule
def partial_mesh(problem: Problem, recipe: Recipe) -> Proposals:
    node = problem.cluster.devices_per_node
    for name in ("tp", "ep", "shard_group"):
        if problem.cluster.topology == "mesh" and 1 < (ranks := getattr(recipe, name) or 1) < node:
            yield from _each(
                f"{name}={ranks} uses {ranks - 1} of each device's {node - 1} links",
                name,
                (1, node),
            )


@rule
def tp_overlap(problem: Problem, recipe: Recipe) -> Proposals:
    if recipe.tp > 1 and not recipe.tp_overlap:
        fault, overlapped = (
            "every layer waits for tp's collectives",
            {"sequence_parallel": True, "tp_overlap": True},
        )
        yield Proposal(fault, recipe=overlapped)
        if "tp_overlap" in problem.framework.needs or problem.framework.built_in:
            yield Proposal(fault, recipe=overlapped | {"compile": True})


@rule
def long_sequence(problem: Problem, recipe: Recipe) -> Proposals:
    if problem.job.seq_len // recipe.cp >= LONG_SEQUENCE and recipe.tp % 2 == 0:
        fault = f"at {problem.job.seq_len:,} tokens, splitting the sequence sends less than splitting the layers"
        yield Proposal(fault, recipe={"tp": recipe.tp // 2, "cp": recipe.cp * 2})


@rule
def pipeline_bubble(problem: Problem, recipe: Recipe) -> Proposals:
    if recipe.pp > 1:
        fault = f"{recipe.pp} stages wait for each other over {problem.accumulation_steps(recipe)} micro-batches"
        yield from _each(fault, "vpp", (recipe.vpp * factor for factor in (2, 3, 4, 5)))
        yield from _each(fault, "micro_batch", divisors(recipe.micro_batch)[:-1])
        yield from _each(fault, "pp", divisors(recipe.pp)[:-1])


@rule
def uneven_stages(problem: Problem, recipe: Recipe) -> Proposals:
    if (layers := problem.model.layers) % recipe.pp:
        fault = f"{layers} layers do not split evenly over {recipe.pp} stages"
        yield from _each(fault, "pp", divisors(math.gcd(layers, problem.cluster.devices)))


@rule
def needless_sharding(problem: Problem, recipe: Recipe) -> Proposals:
    if recipe.zero >= 2:
        fault = f"zero={recipe.zero} sends the model on every micro-batch, and less sharding fits"
        yield from _each(fault, "zero", tuple(range(recipe.zero)))
        yield from _each(
            fault, "shard_group", (max(2, problem.cluster.linked_devices // recipe.tp),)
        )


@rule
def ep_across_nodes(problem: Problem, recipe: Recipe) -> Proposals:
    if recipe.ep > (linked := problem.cluster.linked_devices):
        fault = f"ep={recipe.ep} sends tokens beyond the {linked} devices with fast links"
        yield from _each(fault, "ep", divisors(recipe.ep)[:-1])
        yield Proposal(fault, recipe={"ep": linked, "pp": recipe.pp * recipe.ep // linked})


@rule
def split_experts(problem: Problem, recipe: Recipe) -> Proposals:
    if problem.model.experts and recipe.tp > recipe.ep:
        yield Proposal(
            f"tp={recipe.tp} cuts each expert into narrow matmuls", recipe={"ep": recipe.tp}
        )


@rule
def expert_tile_padding(problem: Problem, recipe: Recipe) -> Proposals:
    if not (model := problem.model).experts or recipe.token_rounding:
        return
    sharing = recipe.cp * min(recipe.tp, recipe.ep)
    tokens = (
        recipe.micro_batch
        * problem.job.seq_len
        / sharing
        * recipe.ep
        * model.experts_per_token
        / model.experts
    )
    if tokens < 8 * TILE:
        fault = f"each expert gets {tokens:.0f} tokens, so padding to {TILE} wastes {TILE / (2 * tokens + TILE):.0%}"
        yield from _each(fault, "micro_batch", _larger_micro_batches(problem, recipe))
        yield from _each(fault, "ep", (2 * recipe.ep, 4 * recipe.ep, 8 * recipe.ep))


@rule
def needless_recompute(problem: Problem, recipe: Recipe) -> Proposals:
    if recipe.recompute != "none":
        fault = f"recompute={recipe.recompute} repeats more than memory needs"
        yield from _each(fault, "recompute", ("none", "attention", "selective"))
        yield from _each(fault, "recompute_share", (0.25, 0.5))


@rule
def slow_attention_kernel(problem: Problem, recipe: Recipe) -> Proposals:
    return _each(
        f"attention_kernel={recipe.attention_kernel} is not the fastest",
        "attention_kernel",
        ("flash",),
    )


@rule
def unfused_kernels(problem: Problem, recipe: Recipe) -> Proposals:
    for name in ("compile", "fused_norm", "fused_loss"):
        yield Proposal("small kernels each read and write whole tensors", recipe={name: True})


@rule
def low_precision_alignment(problem: Problem, recipe: Recipe) -> Proposals:
    if low := format_of(recipe.precision, recipe.scaling):
        multiples = {
            "hidden": 1,
            "ffn_hidden": recipe.tp,
            "expert_ffn_hidden": max(1, recipe.tp // recipe.ep),
        }
        padded = {
            name: round_up(size, low.multiple * shards)
            for name, shards in multiples.items()
            if (size := getattr(problem.model, name)) % (low.multiple * shards)
        }
        fault = f"layers stay 16-bit where a rank's {' or '.join(padded)} is not a multiple of {low.multiple}"
        yield Proposal(fault, model=padded)


@rule
def low_precision_overhead(problem: Problem, recipe: Recipe) -> Proposals:
    if format_of(recipe.precision, recipe.scaling) and not problem.emulates(recipe):
        fault = f"these matmuls are too small for {recipe.precision} to win back its casts"
        yield Proposal(fault, recipe={"precision": problem.cluster.default_precision})
