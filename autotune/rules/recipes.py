"""These rules say which recipes are legal in any framework. `legal.py` says what a rule is.

A field that has no rule here may have any value of its type.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Literal, get_args, get_origin, get_type_hints

from autotune.rules.hybrids import broken_cp_rule, sizes_split_by_tp
from autotune.rules.legal import Legal
from autotune.schema.formats import computing_format
from autotune.schema.layer_pattern import ATTENTION, MLP
from autotune.schema.offload import PARAMETERS_ONLY, OffloadPart, offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import (
    FP8_PRECISIONS,
    FP8_SCALINGS,
    LOSS_KERNELS_EITHER_WAY,
    LOW_PRECISIONS,
    RECIPE_FIELDS,
    Dispatcher,
    ExpertKernel,
    LossKernel,
    Precision,
    Recipe,
    Recompute,
    ShardingBackend,
    expert_tp_size,
)
from autotune.schema.recompute_modules import combinations_of, joined_modules, modules_of
from autotune.schema.routing import EXPERT_TILE

SHORTEST_CP_SHARD = 1024  # tokens; splitting a sequence finer is legal, and never pays
LARGEST_SEARCHED_TP = 16
MOST_SEARCHED_CHUNKS = 12
SENSITIVE_LAYER_SHARE = 0.15  # the share at the end that `auto` tries in BF16
FEWEST_ROUNDED_TOKENS = 2 * EXPERT_TILE  # SonicMoE, arXiv 2512.14080
NO_EXPERTS = "the model has no experts"

Rule = Callable[..., Legal]

_WRITTEN_RULES: dict[str, Rule] = {}


def _rule(function: Rule) -> Rule:
    """Register the function `_FIELD` as the rule of that recipe field."""
    field = function.__name__.removeprefix("_")
    assert field in RECIPE_FIELDS, f"{field} is not a recipe field"
    _WRITTEN_RULES[field] = function
    return function


@cache
def divisors(number: int) -> tuple[int, ...]:
    """Return the number's divisors, in ascending order."""
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return tuple(sorted({*small, *(number // divisor for divisor in small)}))


def micro_batches_of(problem: Problem, tp: int, cp: int, pp: int, micro_batch: int) -> int:
    """Return the micro-batches that a data-parallel rank runs in one step."""
    return problem.job.global_batch * tp * cp * pp // (problem.cluster.devices * micro_batch)


def _switch(can_be_on: bool, rule: str) -> Legal:
    return Legal((False, True) if can_be_on else (False,), rule)


def _is_gpu(problem: Problem) -> bool:
    return problem.cluster.platform in ("cuda", "rocm")


def _has_replicas(problem: Problem, tp: int, pp: int) -> bool:
    """Return whether several data-parallel or context-parallel ranks have the same weights."""
    return problem.cluster.devices > tp * pp


@_rule
def _tp(problem: Problem) -> Legal:
    model, cluster, framework = problem.model, problem.cluster, problem.framework
    heads = "heads" if framework.replicates_kv else "kv_heads"
    names = [heads] if model.has(ATTENTION) else []
    names += ["ffn_hidden", "expert_ffn_hidden", "shared_expert_ffn_hidden"]
    widths = {name: getattr(model, name) for name in names if getattr(model, name)}
    widths |= sizes_split_by_tp(model)
    if framework.tp_across_nodes:
        devices, scope = cluster.devices, "the cluster"
    else:
        devices, scope = cluster.devices_on_a_node, "a node"
    splits = divisors(math.gcd(devices, *widths.values()))
    kv_heads = model.kv_heads if model.has(ATTENTION) else 1
    values = tuple(tp for tp in splits if kv_heads % tp == 0 or tp % kv_heads == 0)
    settings = ", ".join(f"model.{name}={width}" for name, width in widths.items())
    return Legal(
        values,
        f"tp must divide {settings} and the {devices} devices of {scope}",
        searched=tuple(
            tp for tp in values if tp <= LARGEST_SEARCHED_TP and cluster.linked_devices % tp == 0
        ),
    )


@_rule
def _cp(problem: Problem, tp: int) -> Legal:
    devices, seq_len = problem.cluster.devices // tp, problem.job.seq_len
    values = tuple(cp for cp in divisors(devices) if cp == 1 or seq_len % (2 * cp) == 0)
    rule = (
        f"cp must divide cluster.devices / tp = {devices}, "
        f"and twice cp must divide job.seq_len={seq_len}"
    )
    broken = {cp: broken_cp_rule(problem.model, tp, cp) for cp in values[1:]}
    values = tuple(cp for cp in values if not broken.get(cp))
    return Legal(
        values,
        ", and ".join([rule, *dict.fromkeys(filter(None, broken.values()))]),
        searched=tuple(cp for cp in values if cp == 1 or seq_len // cp >= SHORTEST_CP_SHARD),
    )


@_rule
def _pp(problem: Problem, tp: int, cp: int) -> Legal:
    model, framework = problem.model, problem.framework
    if model.tied_embeddings and not framework.tied_pipelines:
        return Legal((1,), f"{framework.name} cannot pipeline a model with tied embeddings")
    devices = problem.cluster.devices // (tp * cp)
    rule = f"pp must divide cluster.devices / (tp x cp) = {devices}"
    if framework.stage_split == "even":
        return Legal(
            divisors(math.gcd(devices, model.layers)),
            f"{rule}, and model.layers={model.layers}, since {framework.name} needs equal stages",
        )
    return Legal(
        tuple(pp for pp in divisors(devices) if pp <= model.layers),
        f"{rule}, and be at most {model.layers} layers",
    )


@_rule
def _micro_batch(problem: Problem, tp: int, cp: int, pp: int) -> Legal:
    dp, batch = problem.cluster.devices // (tp * cp * pp), problem.job.global_batch
    rule = (
        f"micro_batch x dp must divide job.global_batch={batch}, "
        f"and dp = cluster.devices / (tp x cp x pp) is {dp}"
    )
    if batch % dp:
        return Legal((), f"{rule}. Try job.global_batch={batch + dp - batch % dp}")
    return Legal(divisors(batch // dp), rule)


@_rule
def _vpp(problem: Problem, tp: int, cp: int, pp: int, micro_batch: int) -> Legal:
    layers, micro_batches = problem.model.layers, micro_batches_of(problem, tp, cp, pp, micro_batch)
    if pp == 1 or micro_batches % pp:
        return Legal(
            (1,),
            "interleaving needs a pp above 1 that divides "
            f"the {micro_batches} micro-batches of a step",
        )
    if problem.framework.stage_split == "even":
        return Legal(divisors(layers // pp), f"pp x vpp must divide model.layers={layers}")
    # The embedding and the head may each fill a chunk.
    most_chunks = layers + 2
    values = tuple(range(1, most_chunks // pp + 1))
    interleaved = values[1:MOST_SEARCHED_CHUNKS]
    # The search tries equal chunks, if there are any.
    searched = [vpp for vpp in interleaved if 0 in (layers % (pp * vpp), most_chunks % (pp * vpp))]
    if not searched:
        searched = [vpp for vpp in interleaved if vpp in (2, 4, 8)]
    return Legal(
        values, f"pp x vpp must be at most model.layers={layers} plus 2", searched=(1, *searched)
    )


@_rule
def _pp_schedule(problem: Problem, pp: int, vpp: int) -> Legal:
    if pp == 1:
        return Legal(("1f1b",), "a schedule needs a pp above 1")
    values = ("interleaved", "zero_bubble") if vpp > 1 else ("1f1b", "gpipe", "zero_bubble")
    return Legal(values, f"1f1b and gpipe need vpp=1 and interleaved needs more, and vpp is {vpp}")


@_rule
def _ep(problem: Problem, tp: int, pp: int) -> Legal:
    experts, devices = problem.model.experts, problem.cluster.devices // pp
    if not experts:
        return Legal((1,), NO_EXPERTS)
    return Legal(
        tuple(ep for ep in divisors(math.gcd(experts, devices)) if ep % tp == 0 or tp % ep == 0),
        f"ep must divide model.experts={experts} and cluster.devices / pp = {devices}, "
        f"and nest with tp={tp}",
    )


@_rule
def _expert_tp(problem: Problem, tp: int, pp: int, ep: int) -> Legal:
    model, devices = problem.model, problem.cluster.devices // (pp * ep)
    if not model.experts:
        return Legal((None,), NO_EXPERTS)
    sizes = divisors(math.gcd(devices, model.expert_ffn_hidden))
    return Legal(
        (None, *sizes),
        f"expert_tp must divide model.expert_ffn_hidden={model.expert_ffn_hidden} "
        f"and cluster.devices / (pp x ep) = {devices}",
        searched=(None, *(size for size in sizes if size in (1, tp))),
        null_means=expert_tp_size(tp, ep, None),
    )


@_rule
def _expert_kernel(problem: Problem) -> Legal:
    if not problem.model.experts:
        return Legal(("grouped",), NO_EXPERTS)
    return Legal(get_args(ExpertKernel))


@_rule
def _moe_dispatcher(problem: Problem, tp: int, ep: int, expert_tp: int | None) -> Legal:
    if not problem.model.experts:
        return Legal(("alltoall",), NO_EXPERTS)
    rule = "DeepEP and HybridEP need a GPU, and an ep or an expert_tp above 1"
    stays_on_the_rank = ep * expert_tp_size(tp, ep, expert_tp) == 1
    if stays_on_the_rank or not _is_gpu(problem):
        return Legal(("alltoall", "allgather"), rule, has_no_effect=stays_on_the_rank)
    return Legal(get_args(Dispatcher), searched=("alltoall", "allgather", "deepep", "hybridep"))


@_rule
def _sequence_parallel(problem: Problem, tp: int, cp: int, ep: int) -> Legal:
    seq_len = problem.job.seq_len
    can_be_on = tp > 1 and seq_len % (tp * cp) == 0
    if tp > 1 and ep > 1:
        return Legal(
            (True,) if can_be_on else (),
            f"tp with ep needs sequence parallelism, and tp x cp to divide {seq_len}",
        )
    return _switch(
        can_be_on,
        f"sequence parallelism needs a tp above 1 that divides job.seq_len={seq_len} / cp",
    )


@_rule
def _tp_overlap(problem: Problem, sequence_parallel: bool) -> Legal:
    return _switch(
        sequence_parallel and problem.cluster.platform != "cpu",
        "it needs sequence parallelism and a GPU",
    )


@_rule
def _sharding_backend(problem: Problem) -> Legal:
    backends, own = get_args(ShardingBackend), problem.framework.sharding
    return Legal((None, *backends), null_means=own if own in backends else None)


@_rule
def _offload(problem: Problem) -> Legal:
    cluster = problem.cluster
    if cluster.unified_memory or cluster.platform == "mps":
        return Legal(("none",), f"{cluster.device} shares one memory with its host")
    combinations: list[tuple[str, ...]] = [()]
    for part in get_args(OffloadPart):
        if part != "disk" or cluster.disk_bytes:
            combinations += [(*parts, part) for parts in combinations]
    combinations += [
        tuple(PARAMETERS_ONLY if part == "parameters" else part for part in parts)
        for parts in combinations
        if "parameters" in parts and "optimizer" not in parts
    ]
    states = ("optimizer", "parameters", "disk")
    return Legal(
        tuple("+".join(parts) or "none" for parts in combinations),
        "offloading to disk needs cluster.disk, the capacity there",
        searched=("none", "activations", *states, *(f"activations+{state}" for state in states)),
    )


@_rule
def _zero(problem: Problem, tp: int, pp: int, offload: str) -> Legal:
    nothing_to_shard = not _has_replicas(problem, tp, pp)
    if "parameters" in offloaded(offload) and not nothing_to_shard:
        return Legal((3,), "streaming parameters needs zero=3")
    # A pipeline keeps its gathered weights, which makes stages 2 and 3 the same.
    searched = (0, 1, 3) if pp > 1 else None
    return Legal((0, 1, 2, 3), "ZeRO has stages 0 to 3", searched=searched, alike=nothing_to_shard)


def _at_link_boundaries(problem: Problem, tp: int, groups: tuple[int, ...]) -> list[int]:
    """Return the groups that end where the links get slower: at a pair of devices, or at a node."""
    boundaries = [problem.cluster.linked_devices]
    if problem.cluster.pair_gb_per_s:
        boundaries.append(2)
    return [ranks for ranks in groups if ranks * tp in boundaries]


@_rule
def _shard_group(problem: Problem, tp: int, pp: int, zero: int) -> Legal:
    ranks = problem.cluster.devices // (tp * pp)
    groups = divisors(ranks)[1:] if zero else ()
    worth_searching = groups[:-1] if zero == 3 else ()
    return Legal(
        (None, *groups),
        f"a shard group needs zero above 0, and must divide dp x cp = {ranks}",
        searched=(None, *_at_link_boundaries(problem, tp, worth_searching)),
    )


@_rule
def _secondary_shard_group(
    problem: Problem, tp: int, pp: int, zero: int, shard_group: int | None
) -> Legal:
    ranks = shard_group or problem.cluster.devices // (tp * pp)
    groups = divisors(ranks)[1:-1] if zero == 3 else ()
    return Legal(
        (None, *groups),
        "a second copy needs zero=3, "
        f"and a group that is a part of the {ranks} ranks that share the first",
        searched=(None, *_at_link_boundaries(problem, tp, groups)),
    )


@_rule
def _sync_each_batch(
    problem: Problem,
    tp: int,
    cp: int,
    pp: int,
    micro_batch: int,
    sharding_backend: str | None,
    zero: int,
) -> Legal:
    if sharding_backend == "deepspeed":
        return Legal((True,), "DeepSpeed reduces sharded gradients after every micro-batch")
    accumulates = micro_batches_of(problem, tp, cp, pp, micro_batch) > 1
    matters = accumulates and zero >= 2 and _has_replicas(problem, tp, pp)
    # Whole gradients undo much of the sharding, so only a framework that defaults to them tries.
    is_usual = problem.framework.usual.get("sync_each_batch") is False
    return Legal((True, False), searched=None if is_usual else (True,), has_no_effect=not matters)


@_rule
def _sharded_loading(problem: Problem, tp: int, pp: int, zero: int) -> Legal:
    matters = zero >= 2 and _has_replicas(problem, tp, pp)
    return Legal((True, False), has_no_effect=not matters)


@_rule
def _dp_overlap(problem: Problem, tp: int, pp: int) -> Legal:
    return Legal((True, False), has_no_effect=not _has_replicas(problem, tp, pp))


@_rule
def _recompute_modules(problem: Problem) -> Legal:
    model = problem.model
    modules = modules_of(
        latent_attention=model.kv_lora_rank,
        experts=model.experts,
        shared_experts=model.shared_expert_ffn_hidden,
    )
    # recompute=attention stands for core_attn.
    singly = [name for name in modules if name != "core_attn" and (name != "mlp" or model.has(MLP))]
    # These cost little to work out again, so they are also tried together.
    cheap = joined_modules(set(modules) & {"mla_up_proj", "moe_act", "layernorm"})
    searched = dict.fromkeys((None, *singly, cheap))
    # Transformer Engine runs a norm inside the next matmul, except before experts and in MLA.
    has_norms_apart = model.experts or model.kv_lora_rank
    if problem.framework.layer_library == "transformer_engine" and not has_norms_apart:
        del searched["layernorm"]
    return Legal(
        (None, *combinations_of(modules)),
        f"the model has only the modules {', '.join(modules)}",
        searched=tuple(searched),
        is_long=True,
    )


@_rule
def _recompute(problem: Problem, attention_kernel: str, recompute_modules: str | None) -> Legal:
    if recompute_modules:
        rule = f"recompute_modules={recompute_modules} is what recompute=selective works out again"
        return Legal(("selective",), rule, implied=True)
    if attention_kernel == "math":
        return Legal(get_args(Recompute), searched=("none", "attention", "selective", "full"))
    # A fused kernel keeps no scores, so recomputing attention alone saves nothing.
    return Legal(get_args(Recompute), searched=("none", "selective", "full"))


@_rule
def _recompute_share(problem: Problem, recompute: str) -> Legal:
    if recompute == "none":
        return Legal((1.0,), "a share of the layers needs a recompute mode")
    return Legal((1.0, 0.75, 0.5, 0.25), allows_any=True)


@_rule
def _loss_kernel(problem: Problem) -> Legal:
    kernels = get_args(LossKernel)
    offered = problem.framework.choices.get("loss_kernel", kernels)
    # Where a framework has torch's own loss, that is what null stands for.
    return Legal((None, *kernels), searched=kernels if "fp32" in offered else None)


@_rule
def _fused_loss(problem: Problem, loss_kernel: str | None) -> Legal:
    if loss_kernel in LOSS_KERNELS_EITHER_WAY:
        return Legal((False, True))
    is_fused = loss_kernel == "chunked"
    rule = f"loss_kernel={loss_kernel} is {'a' if is_fused else 'no'} fused loss"
    return Legal((is_fused,), rule, implied=True)


@_rule
def _optimizer_in_backward(problem: Problem, tp: int, cp: int, pp: int, micro_batch: int) -> Legal:
    return _switch(
        problem.job.grad_clip is None and micro_batches_of(problem, tp, cp, pp, micro_batch) == 1,
        "updating during backward needs job.grad_clip=null and one micro-batch a step",
    )


@_rule
def _precision(problem: Problem) -> Legal:
    cluster = problem.cluster
    runnable = {"fp32", *cluster.formats}
    if cluster.platform == "cpu":
        runnable.add("bf16")  # every CPU takes BF16, in hardware or not
    rule = f"{cluster.device} lacks that format"
    if problem.framework.built_in:
        rule += ", and trainer.emulate is off"
    values = tuple(name for name in get_args(Precision) if name in runnable or problem.emulate)
    return Legal(values, rule)


@_rule
def _scaling(problem: Problem, precision: str) -> Legal:
    if precision in ("mxfp8", "mxfp4"):
        rule = "an MX format rounds its scales up, or down by OCP's rule"
        return Legal((None, "floor"), rule, searched=(None,))
    if precision == "fp8":
        return Legal(FP8_SCALINGS, "fp8 scales by tensor, by row or by block")
    return Legal((None,), "only fp8 and the MX formats have a choice of scaling")


@_rule
def _bf16_last_layers(problem: Problem, precision: str) -> Legal:
    if precision not in LOW_PRECISIONS:
        return Legal((0,), "only a precision under 16 bits leaves layers in BF16")
    layers = problem.model.layers
    sensitive_layers = min(layers - 1, math.ceil(SENSITIVE_LAYER_SHARE * layers))
    return Legal(
        tuple(range(layers)),
        f"it must be below model.layers={layers}",
        searched=(0, sensitive_layers) if sensitive_layers else (0,),
    )


@_rule
def _fp8_param_gather(problem: Problem, zero: int, precision: str) -> Legal:
    return _switch(
        zero > 0 and precision in FP8_PRECISIONS,
        "gathering weights in FP8 needs zero above 0, and precision=fp8 or mxfp8",
    )


@_rule
def _master_weights(problem: Problem, precision: str) -> Legal:
    values = (True,) if precision == "fp32" else (True, False)
    # PEFT keeps adapters in fp32, whatever the dtype of the model.
    default = True if problem.job.adapter != "none" else None
    return Legal(values, "fp32 weights are their own master", default=default)


@_rule
def _grad_dtype(
    problem: Problem, sharding_backend: str | None, precision: Precision, master_weights: bool
) -> Legal:
    dtype = computing_format(precision)
    return Legal(
        (dtype, "fp32") if master_weights and dtype != "fp32" else (dtype,),
        "gradients have the dtype of the weights that compute, or of the master weights",
        default=dtype if sharding_backend == "deepspeed" else None,  # its grad_accum_dtype
    )


@_rule
def _compile(problem: Problem) -> Legal:
    return Legal((False, True), searched=None if _is_gpu(problem) else (False,))


@_rule
def _moe_overlap(
    problem: Problem, tp: int, cp: int, pp: int, micro_batch: int, ep: int, moe_dispatcher: str
) -> Legal:
    has_neighbour = micro_batches_of(problem, tp, cp, pp, micro_batch) > 1
    if ep == 1 or moe_dispatcher == "allgather" or not _is_gpu(problem):
        return Legal(
            (False,), "it needs a GPU, an ep above 1, and a moe_dispatcher other than allgather"
        )
    # A step's only micro-batch has no other to run beside.
    return Legal((False, True), has_no_effect=not has_neighbour)


@_rule
def _cuda_graphs(problem: Problem) -> Legal:
    if not _is_gpu(problem):
        return Legal((False,), "CUDA graphs need a GPU")
    # A graph has one shape, so every micro-batch would have to be padded to the longest.
    return Legal((False, True), searched=(False,) if problem.job.padded else None)


@_rule
def _token_rounding(problem: Problem, tp: int, cp: int, micro_batch: int, ep: int) -> Legal:
    model = problem.model
    if not model.experts:
        return Legal((False,), NO_EXPERTS)
    rank_tokens = micro_batch * problem.job.example_len // (cp * min(tp, ep))
    expert_tokens = rank_tokens * model.experts_per_token // model.experts
    return _switch(
        expert_tokens >= FEWEST_ROUNDED_TOKENS,
        f"rounding harms learning unless a rank routes {FEWEST_ROUNDED_TOKENS} tokens of a "
        f"micro-batch to the mean expert, and here it routes {expert_tokens}",
    )


def _any_value_of(field: str) -> Rule:
    """Return the rule that allows every value of the field's type."""
    kind = get_type_hints(Recipe)[field]
    assert kind is bool or get_origin(kind) is Literal, f"recipe.{field} needs a rule"
    legal = Legal((False, True) if kind is bool else get_args(kind))
    return lambda problem: legal


RULES = {field: _WRITTEN_RULES.get(field) or _any_value_of(field) for field in RECIPE_FIELDS}
