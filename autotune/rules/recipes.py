"""Which recipes are legal anywhere.

A rule gives the legal values of the field that it is named for. Its parameters name the earlier fields that it reads.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import get_args

from autotune.schema.formats import computing_format
from autotune.schema.problem import Problem
from autotune.schema.recipe import (
    FP8_SCALINGS,
    LOW_PRECISIONS,
    AttentionKernel,
    Choice,
    OffloadPart,
    Optimizer,
    Precision,
    Recompute,
    as_typed,
    offloaded,
)
from autotune.schema.routing import EXPERT_TILE

SHORTEST_CP_SHARD = 1024  # tokens; splitting a sequence finer is legal, and never pays
LARGEST_SEARCHED_TP = 16
MOST_SEARCHED_CHUNKS = 12
SENSITIVE_LAYERS = 0.15  # the share at the end that `auto` tries in BF16
FEWEST_ROUNDED_TOKENS = 2 * EXPERT_TILE  # SonicMoE, arXiv 2512.14080


@dataclass(frozen=True)
class Legal:
    values: tuple[Choice, ...]  # the plainest first
    rule: str = ""
    searched: tuple[Choice, ...] | None = None  # what `auto` tries, if not all of them
    alike: bool = False  # they all run the same here, so one stands for the rest
    or_any: bool = False  # the values are only examples
    narrows: "Legal | None" = None  # the wider rule that this one was cut from

    def allows(self, value: Choice) -> bool:
        return self.or_any or value in self.values

    def refusal(self, field: str, *refused: Choice) -> str:
        if not refused:
            return f"No value of recipe.{field} is legal: {self.rule}."
        broken = self
        while broken.narrows and not any(map(broken.narrows.allows, refused)):
            broken = broken.narrows
        way_out = (
            f"Legal values: {as_typed(*self.values)}." if self.values else "No value is legal."
        )
        return f"recipe.{field}={as_typed(*refused)} is illegal: {broken.rule}. {way_out}"


@cache
def divisors(number: int) -> tuple[int, ...]:
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return tuple(sorted({*small, *(number // divisor for divisor in small)}))


def _where(values: Iterable[int], test: Callable[[int], object]) -> tuple[int, ...]:
    return tuple(value for value in values if test(value))


def _switch(possible: bool, rule: str) -> Legal:
    return Legal((False, True) if possible else (False,), rule)


def micro_batches_of(problem: Problem, tp: int, cp: int, pp: int, micro_batch: int) -> int:
    return problem.job.global_batch * tp * cp * pp // (problem.cluster.devices * micro_batch)


def _tp(problem: Problem) -> Legal:
    model, cluster, framework = problem.model, problem.cluster, problem.framework
    heads = "heads" if framework.replicates_kv else "kv_heads"
    names = (heads, "ffn_hidden", "expert_ffn_hidden", "shared_expert_ffn_hidden")
    widths = {f"model.{name}={size}": size for name in names if (size := getattr(model, name))}
    devices = cluster.devices if framework.tp_across_nodes else cluster.devices_on_a_node
    splits = divisors(math.gcd(devices, *widths.values()))
    values = _where(splits, lambda tp: model.kv_heads % tp == 0 or tp % model.kv_heads == 0)
    return Legal(
        values,
        f"tp must divide {', '.join(widths)} and the {devices} devices of "
        + ("the cluster" if framework.tp_across_nodes else "a node"),
        searched=_where(
            values, lambda tp: tp <= LARGEST_SEARCHED_TP and cluster.linked_devices % tp == 0
        ),
    )


def _cp(problem: Problem, tp: int) -> Legal:
    devices, seq_len = problem.cluster.devices // tp, problem.job.seq_len
    values = _where(divisors(devices), lambda cp: cp == 1 or seq_len % (2 * cp) == 0)
    return Legal(
        values,
        f"cp must divide cluster.devices / tp = {devices}, and twice cp must divide job.seq_len={seq_len}",
        searched=_where(values, lambda cp: cp == 1 or seq_len // cp >= SHORTEST_CP_SHARD),
    )


def _pp(problem: Problem, tp: int, cp: int) -> Legal:
    model, framework, devices = (
        problem.model,
        problem.framework,
        problem.cluster.devices // (tp * cp),
    )
    if model.tied_embeddings and not framework.tied_pipelines:
        return Legal((1,), f"{framework.name} cannot pipeline a model with tied embeddings")
    rule = f"pp must divide cluster.devices / (tp x cp) = {devices}, and "
    if framework.stage_split == "even":
        rule += f"model.layers={model.layers}, since {framework.name} needs equal stages"
        return Legal(divisors(math.gcd(devices, model.layers)), rule)
    return Legal(
        _where(divisors(devices), lambda pp: pp <= model.layers),
        rule + f"be at most {model.layers} layers",
    )


def _micro_batch(problem: Problem, tp: int, cp: int, pp: int) -> Legal:
    dp, batch = problem.cluster.devices // (tp * cp * pp), problem.job.global_batch
    return Legal(
        () if batch % dp else divisors(batch // dp),
        f"micro_batch x dp must divide job.global_batch={batch}, and dp = cluster.devices / (tp x cp x pp) is {dp}"
        + f". Try job.global_batch={-(-batch // dp) * dp}" * bool(batch % dp),
    )


def _vpp(problem: Problem, tp: int, cp: int, pp: int, micro_batch: int) -> Legal:
    layers, micro_batches = problem.model.layers, micro_batches_of(problem, tp, cp, pp, micro_batch)
    if pp == 1 or micro_batches % pp:
        return Legal(
            (1,),
            f"interleaving needs a pp above 1 that divides the {micro_batches} micro-batches of a step",
        )
    if problem.framework.stage_split == "even":
        return Legal(divisors(layers // pp), f"pp x vpp must divide model.layers={layers}")
    # The embedding and the head may each fill a chunk.
    values = tuple(range(1, (layers + 2) // pp + 1))
    few = values[1:MOST_SEARCHED_CHUNKS]
    neat = _where(few, lambda vpp: 0 in (layers % (pp * vpp), (layers + 2) % (pp * vpp)))
    return Legal(
        values,
        f"pp x vpp must be at most model.layers={layers} plus 2",
        searched=(
            1,
            *(neat or _where(few, lambda vpp: vpp in (2, 4, 8))),
        ),  # equal chunks, if there are any
    )


def _pp_schedule(problem: Problem, pp: int, vpp: int) -> Legal:
    if pp == 1:
        return Legal(("1f1b",), "a schedule needs a pp above 1")
    values = ("interleaved", "zero_bubble") if vpp > 1 else ("1f1b", "gpipe", "zero_bubble")
    return Legal(values, f"1f1b and gpipe need vpp=1 and interleaved needs more, and vpp is {vpp}")


def _ep(problem: Problem, tp: int, pp: int) -> Legal:
    experts, devices = problem.model.experts, problem.cluster.devices // pp
    if not experts:
        return Legal((1,), "the model has no experts")
    return Legal(
        _where(divisors(math.gcd(experts, devices)), lambda ep: ep % tp == 0 or tp % ep == 0),
        f"ep must divide model.experts={experts} and cluster.devices / pp = {devices}, and nest with tp={tp}",
    )


def _sequence_parallel(problem: Problem, tp: int, cp: int, ep: int) -> Legal:
    seq_len = problem.job.seq_len
    possible = tp > 1 and seq_len % (tp * cp) == 0
    if tp > 1 and ep > 1:
        return Legal(
            (True,) * possible,
            f"tp with ep needs sequence parallelism, and tp x cp to divide {seq_len}",
        )
    return _switch(
        possible, f"sequence parallelism needs a tp above 1 that divides job.seq_len={seq_len} / cp"
    )


def _tp_overlap(problem: Problem, sequence_parallel: bool) -> Legal:
    return _switch(
        sequence_parallel and problem.cluster.platform != "cpu",
        "it needs sequence parallelism and a GPU",
    )


def _offload(problem: Problem) -> Legal:
    cluster = problem.cluster
    if cluster.platform == "mps":
        return Legal(("none",), f"{cluster.device} shares one memory with its host")
    combinations: list[tuple[str, ...]] = [()]
    for part in get_args(OffloadPart):
        combinations += [
            (*parts, part) for parts in combinations if part != "disk" or cluster.disk_bytes
        ]
    states = ("optimizer", "parameters", "disk")
    return Legal(
        tuple("+".join(parts) or "none" for parts in combinations),
        "offloading to disk needs cluster.disk, the room there",
        searched=("none", "activations", *states, *(f"activations+{state}" for state in states)),
    )


def _zero(problem: Problem, tp: int, pp: int, offload: str) -> Legal:
    alone = problem.cluster.devices == tp * pp  # one data-parallel rank has nothing to shard
    if "parameters" in offloaded(offload) and not alone:
        return Legal((3,), "streaming parameters needs zero=3")
    # A pipeline keeps its gathered weights, which makes stages 2 and 3 the same.
    return Legal(
        (0, 1, 2, 3), "ZeRO has stages 0 to 3", searched=(0, 1, 3) if pp > 1 else None, alike=alone
    )


def _link_levels(problem: Problem, tp: int, groups: tuple[int, ...]) -> tuple[int, ...]:
    """The groups that end where the links get slower: a package's two dies, and a node."""
    cluster = problem.cluster
    return _where(
        groups, lambda ranks: ranks * tp in (cluster.twin_gb_per_s and 2, cluster.linked_devices)
    )


def _shard_group(problem: Problem, tp: int, pp: int, zero: int) -> Legal:
    ranks = problem.cluster.devices // (tp * pp)
    groups = divisors(ranks)[1:] if zero else ()
    return Legal(
        (None, *groups),
        f"a shard group needs zero above 0, and must divide dp x cp = {ranks}",
        searched=(None, *_link_levels(problem, tp, groups[:-1] if zero == 3 else ())),
    )


def _secondary_shard_group(
    problem: Problem, tp: int, pp: int, zero: int, shard_group: int | None
) -> Legal:
    ranks = shard_group or problem.cluster.devices // (tp * pp)
    groups = divisors(ranks)[1:-1] if zero == 3 else ()
    return Legal(
        (None, *groups),
        f"a second copy needs zero=3, and a group that is a part of the {ranks} ranks that share the first",
        searched=(None, *_link_levels(problem, tp, groups)),
    )


def _attention_kernel(problem: Problem) -> Legal:
    return Legal(get_args(AttentionKernel))


def _recompute(problem: Problem, attention_kernel: str) -> Legal:
    # A fused kernel keeps no scores, so recomputing attention alone saves nothing.
    attention = ("attention",) * (attention_kernel == "math")
    return Legal(get_args(Recompute), searched=("none", *attention, "selective", "full"))


def _recompute_share(problem: Problem, recompute: str) -> Legal:
    if recompute == "none":
        return Legal((1.0,), "a share of the layers needs a recompute mode")
    return Legal((1.0, 0.75, 0.5, 0.25), or_any=True)


def _either(problem: Problem) -> Legal:
    return Legal((False, True))


def _optimizer(problem: Problem) -> Legal:
    return Legal(get_args(Optimizer))


def _optimizer_in_backward(problem: Problem, tp: int, cp: int, pp: int, micro_batch: int) -> Legal:
    return _switch(
        problem.job.grad_clip is None and micro_batches_of(problem, tp, cp, pp, micro_batch) == 1,
        "updating during backward needs job.grad_clip=null and one micro-batch a step",
    )


def _precision(problem: Problem) -> Legal:
    cluster = problem.cluster
    # Every CPU takes BF16, in hardware or not.
    runnable = {"fp32", *cluster.formats, *(["bf16"] if cluster.platform == "cpu" else [])}
    return Legal(
        tuple(name for name in get_args(Precision) if name in runnable or problem.emulate),
        f"{cluster.device} lacks that format"
        + ", and trainer.emulate is off" * problem.framework.built_in,
    )


def _scaling(problem: Problem, precision: str) -> Legal:
    if precision in ("mxfp8", "mxfp4"):
        return Legal(
            (None, "floor"),
            "an MX format rounds its scales up, or down by OCP's rule",
            searched=(None,),
        )
    if precision == "fp8":
        return Legal(FP8_SCALINGS, "fp8 scales by tensor, by row or by block")
    return Legal((None,), "only fp8 and the MX formats have a choice of scaling")


def _bf16_last_layers(problem: Problem, precision: str) -> Legal:
    layers = problem.model.layers
    if precision not in LOW_PRECISIONS:
        return Legal((0,), "only a precision under 16 bits leaves layers in BF16")
    few = min(layers - 1, math.ceil(SENSITIVE_LAYERS * layers))
    return Legal(
        tuple(range(layers)), f"it must be below model.layers={layers}", searched=tuple({0, few})
    )


def _master_weights(problem: Problem, precision: str) -> Legal:
    return Legal(
        (True,) if precision == "fp32" else (True, False), "fp32 weights are their own master"
    )


def _grad_dtype(problem: Problem, precision: Precision, master_weights: bool) -> Legal:
    return Legal(
        tuple(dict.fromkeys([computing_format(precision), *["fp32"] * master_weights])),
        "gradients have the dtype of the weights that compute, or of the master weights",
    )


def _compile(problem: Problem) -> Legal:
    return Legal(
        (False, True), searched=None if problem.cluster.platform in ("cuda", "rocm") else (False,)
    )


def _token_rounding(problem: Problem, tp: int, cp: int, micro_batch: int, ep: int) -> Legal:
    model = problem.model
    if not model.experts:
        return Legal((False,), "the model has no experts")
    each = (
        micro_batch
        * problem.job.seq_len
        // (cp * min(tp, ep))
        * model.experts_per_token
        // model.experts
    )
    return _switch(
        each >= FEWEST_ROUNDED_TOKENS,
        f"rounding harms learning unless a rank routes {FEWEST_ROUNDED_TOKENS} tokens of a micro-batch to the mean "
        f"expert, and here it routes {each}",
    )


RULES: dict[str, Callable[..., Legal]] = {
    "tp": _tp,
    "cp": _cp,
    "pp": _pp,
    "micro_batch": _micro_batch,
    "vpp": _vpp,
    "pp_schedule": _pp_schedule,
    "ep": _ep,
    "sequence_parallel": _sequence_parallel,
    "tp_overlap": _tp_overlap,
    "offload": _offload,
    "zero": _zero,
    "shard_group": _shard_group,
    "secondary_shard_group": _secondary_shard_group,
    "attention_kernel": _attention_kernel,
    "recompute": _recompute,
    "recompute_share": _recompute_share,
    "fused_norm": _either,
    "fused_loss": _either,
    "optimizer": _optimizer,
    "optimizer_in_backward": _optimizer_in_backward,
    "precision": _precision,
    "scaling": _scaling,
    "bf16_last_layers": _bf16_last_layers,
    "master_weights": _master_weights,
    "grad_dtype": _grad_dtype,
    "compile": _compile,
    "token_rounding": _token_rounding,
}
