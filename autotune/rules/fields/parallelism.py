"""The rules of tensor, context and pipeline parallelism, and of the micro-batch."""

import math

from autotune.rules.counts import divisors, micro_batches_of
from autotune.rules.fields.table import RuleTable, switch
from autotune.rules.hybrids import broken_cp_rule, sizes_split_by_tp
from autotune.rules.legal import Legal
from autotune.schema.layer_pattern import ATTENTION
from autotune.schema.problem import Problem

SHORTEST_CP_SHARD = 1024  # tokens; splitting a sequence finer is legal, and never pays
LARGEST_SEARCHED_TP = 16
MOST_SEARCHED_CHUNKS = 12

RULES = RuleTable()


@RULES.add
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


@RULES.add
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


@RULES.add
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


@RULES.add
def _micro_batch(problem: Problem, tp: int, cp: int, pp: int) -> Legal:
    dp, batch = problem.cluster.devices // (tp * cp * pp), problem.job.global_batch
    rule = (
        f"micro_batch x dp must divide job.global_batch={batch}, "
        f"and dp = cluster.devices / (tp x cp x pp) is {dp}"
    )
    if batch % dp:
        return Legal((), f"{rule}. Try job.global_batch={batch + dp - batch % dp}")
    return Legal(divisors(batch // dp), rule)


@RULES.add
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


@RULES.add
def _pp_schedule(problem: Problem, pp: int, vpp: int) -> Legal:
    if pp == 1:
        return Legal(("1f1b",), "a schedule needs a pp above 1")
    values = ("interleaved", "zero_bubble") if vpp > 1 else ("1f1b", "gpipe", "zero_bubble")
    return Legal(values, f"1f1b and gpipe need vpp=1 and interleaved needs more, and vpp is {vpp}")


@RULES.add
def _sequence_parallel(problem: Problem, tp: int, cp: int, ep: int) -> Legal:
    seq_len = problem.job.seq_len
    can_be_on = tp > 1 and seq_len % (tp * cp) == 0
    if tp > 1 and ep > 1:
        return Legal(
            (True,) if can_be_on else (),
            f"tp with ep needs sequence parallelism, and tp x cp to divide {seq_len}",
        )
    return switch(
        can_be_on,
        f"sequence parallelism needs a tp above 1 that divides job.seq_len={seq_len} / cp",
    )


@RULES.add
def _tp_overlap(problem: Problem, sequence_parallel: bool) -> Legal:
    return switch(
        sequence_parallel and problem.cluster.platform != "cpu",
        "it needs sequence parallelism and a GPU",
    )
