"""A whole step. `step_work` is physics alone, and `step_time` lays it out with a framework's fitted overheads."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.layouts import Layouts
from autotune.priors.memory.trainer import activations_of
from autotune.priors.network import Group
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import Stage
from autotune.priors.time.layer import LAYER_FIELDS, Layer
from autotune.priors.time.weights import WEIGHT_FIELDS, Weights
from autotune.schema.framework import Framework

ZERO_BUBBLE_SHARE = 1 / 3  # of 1F1B's bubble
OPERATORS_PER_UNIT = 30  # FSDP's hooks, for each layer and micro-batch
OPERATORS_PER_SEND = 25  # the host waits for a stage's receive, and so falls behind
PREFETCH_EXPOSED_SHARE = (
    0.2  # of traffic that is sent a layer ahead: it competes with the compute beside it
)
BACKWARD_SHARE = 2 / 3  # of a micro-batch
HOST_SHARPNESS = (
    3  # kernels differ in length, so the host holds some back even when it keeps up on average
)

TIME_CATEGORIES = (
    *("matmul", "attention", "memory_bound", "quantisation", "recompute", "launch"),
    *("tp", "cp", "ep", "pp", "bubble", "dp", "optimizer", "offload"),
)
COLLECTIVES = ("tp", "cp", "ep", "pp")
KERNELS = ("matmul", "attention", "recompute")


@dataclass(frozen=True, kw_only=True)
class Work:
    """Seconds, and counts of operators. The tallies are of one micro-batch, and the rest of a step."""

    layer: Tally
    head: Tally
    send_s: Column  # between a stage and its neighbours, for one micro-batch
    send_operators: Column
    layers: Column
    most_layers: Column  # on any stage
    last_layers: Column
    micro_batches: Column
    bubble_share: Column  # of one micro-batch's way through the other stages
    dp_s: Column
    dp_window: Column  # the micro-batches that it can run beside
    prefetches: Column  # it goes layer by layer, not in one piece a step
    streaming_s: Column
    weight_traffic_s: Column
    optimizer_s: Column
    host_step_s: Column
    host_step_window: Column = 0.0  # the share of a micro-batch that it can run beside
    straggling: Column = (
        0.0  # the share by which the rank with the longest sequences is behind the mean one
    )
    asynchronous: Column


def step_work(layouts: Layouts, stages: list[Stage], host_bytes: Column = 0) -> Work:
    """`host_bytes` is what a node offloads to its memory, and so decides which of its tiers are in use."""
    problem, rates = layouts.problem, achieved_rates(layouts.problem.cluster)
    if problem.job.lengths:
        layouts = Layouts(problem, layouts.recipes, typical=True)
    node_link_bytes_per_s = rates.host_bytes_per_s * problem.cluster.devices_on_a_node
    streaming_slowdown = rates.slowdown_by_tiers(host_bytes, node_link_bytes_per_s)
    # Many recipes differ only in what these parts do not read.
    # A share is rounded to the whole layers of a chunk.
    kinds, mixes = layouts.distinct(
        LAYER_FIELDS + ("pp", "vpp") * (layouts.recipes.values_of("recompute_share") != {1})
    )
    layer, head = Layer(kinds).cost().take(mixes), Layer(kinds).head_cost().take(mixes)
    kinds, mixes = layouts.distinct(WEIGHT_FIELDS)
    first = Weights(
        kinds, Stage(kinds, 0)
    )  # it ends its backward last, so its gradients are the ones waited for
    weights = Tally(
        dp=first.dp_s(),
        streaming=first.streaming_s(),
        traffic=first.traffic_s(),
        optimizer=first.optimizer_s(),
        host_link=first.host_link_s(),
        host_step=first.host_step_s(),
        send=_send_s(kinds),
    ).take(mixes)
    if np.any(layouts.host_activations):
        kept_bytes = layouts.micro_batches * activations_of(layouts).kept_bytes(stages[0])
        weights += {"streaming": layouts.host_activations * 2 * kept_bytes / rates.host_bytes_per_s}
    # Interleaving ends the backward of the later chunks early.
    last_round = 1 + (layouts.pp - 1) * (1 - 1 / layouts.vpp)
    return Work(
        layer=layer + {"operators": OPERATORS_PER_UNIT * (layouts.copies | (layouts.zero >= 2))},
        head=head,
        # Without sequence parallelism, each of the built-in trainer's tp ranks sends the whole.
        send_s=weights["send"]
        * np.where(layouts.built_in, layouts.tp / layouts.sequence_shards, 1),
        send_operators=OPERATORS_PER_SEND * (layouts.pp > 1) * (layouts.vpp == 1),
        layers=problem.model.layers,
        most_layers=reduce(np.maximum, (stage.layers for stage in stages)),
        last_layers=stages[-1].layers,
        micro_batches=layouts.micro_batches,
        bubble_share=np.where(
            layouts.recipes.have("pp_schedule", "zero_bubble"), ZERO_BUBBLE_SHARE, 1
        )
        / layouts.vpp,
        dp_s=weights["dp"],
        dp_window=np.where(
            layouts.reduces_each_micro_batch, layouts.micro_batches, last_round * ~layouts.sums_late
        )
        * ~layouts.trainer_offloads,
        prefetches=layouts.reduces_each_micro_batch & rates.asynchronous,
        streaming_s=weights["streaming"] * streaming_slowdown,
        weight_traffic_s=weights["traffic"],
        optimizer_s=weights["optimizer"],
        host_step_s=weights["host_link"]
        + weights["host_step"] * rates.slowdown_by_tiers(host_bytes, rates.host_step_bytes_per_s),
        host_step_window=BACKWARD_SHARE * (layouts.steps_in_backward & rates.asynchronous),
        straggling=_straggling(layouts),
        asynchronous=rates.asynchronous,
    )


def _straggling(layouts: Layouts) -> Column:
    """Ranks that meet in every micro-batch wait for the longest of them all. Over several, luck evens out."""
    if not (lengths := layouts.problem.job.padded):
        return 0.0
    sequences, mixes = np.unique(
        layouts.micro_batch * layouts.peers / layouts.cp, return_inverse=True
    )
    longest = np.array([lengths.longest_of(count) for count in sequences])[mixes]
    return (longest / layouts.seq_len - 1) / np.where(
        layouts.reduces_each_micro_batch, 1, layouts.micro_batches**0.5
    )


def _send_s(layouts: Layouts) -> Column:
    """Each chunk passes on an activation and a gradient. tp's ranks send a share each."""
    problem = layouts.problem
    neighbours = Group(
        achieved_rates(problem.cluster), layouts.pp, problem.cluster.devices / layouts.pp
    )
    one_s = neighbours.send_s(
        layouts.tokens * problem.model.hidden * layouts.compute_bytes / layouts.tp
    )
    # An interleaved stage has another chunk to work on meanwhile, which hides most of a send.
    return 2 * one_s * np.where(layouts.vpp > 1, layouts.vpp / 4, 1)


def step_time(work: Work, overheads: Framework) -> Tally:
    """Where the slowest stage's time goes. The categories add up to the step."""
    factors = dict.fromkeys(COLLECTIVES, overheads.network_factor) | dict.fromkeys(
        KERNELS, overheads.kernel_factor
    )
    factors["operators"] = overheads.launch_us * 1e-6
    layer, head = (
        Tally(
            {
                name: part * factors.get(name, overheads.traffic_factor)
                for name, part in cost.items()
            }
        )
        for cost in (work.layer, work.head)
    )
    layer_host_s, head_host_s = layer.pop("operators"), head.pop("operators")
    layer_s, head_s = layer.total, head.total

    def stage_s(layers: Column, heads: Column) -> Column:
        device_s, host_s = (
            layers * layer_s + heads * head_s,
            layers * layer_host_s + heads * head_host_s,
        )
        beside_s = (device_s**HOST_SHARPNESS + host_s**HOST_SHARPNESS) ** (1 / HOST_SHARPNESS)
        return np.where(work.asynchronous, beside_s, device_s + host_s)

    fullest_s, last_s = stage_s(work.most_layers, 0), stage_s(work.last_layers, 1)
    slowest_s, is_last = np.maximum(fullest_s, last_s), last_s >= fullest_s
    seconds: Tally = layer * np.where(is_last, work.last_layers, work.most_layers) + head * is_last
    seconds["launch"] = slowest_s - seconds.total
    seconds["pp"] = (
        work.send_s * overheads.network_factor + work.send_operators * factors["operators"]
    )
    seconds *= work.micro_batches
    # While the pipeline fills and drains, the slowest stage waits for one micro-batch's way through the others.
    other_stages = np.maximum(0, stage_s(work.layers, 1) - slowest_s)
    seconds["bubble"] = (
        work.bubble_share * other_stages * (1 + seconds["pp"] / (work.micro_batches * slowest_s))
    )

    once_a_step = Tally(
        memory_bound=work.weight_traffic_s * overheads.traffic_factor,
        dp=exposed_dp_s(work, overheads, work.dp_s, slowest_s),
        optimizer=work.optimizer_s * overheads.traffic_factor,
        offload=_exposed_s(work.host_step_s, work.host_step_window * slowest_s)
        + _exposed_s(work.streaming_s, work.micro_batches * work.asynchronous * slowest_s),
    )
    return Tally(seconds + once_a_step)


def exposed_dp_s(
    work: Work, overheads: Framework, traffic_s: Column, micro_batch_s: Column
) -> Column:
    """What a step waits for of its data-parallel traffic, and for its slowest rank."""
    share = np.where(work.prefetches, PREFETCH_EXPOSED_SHARE, overheads.exposed_share)
    waiting_s = work.straggling * work.micro_batches * micro_batch_s
    return (
        _exposed_s(traffic_s * overheads.network_factor, work.dp_window * micro_batch_s, share)
        + waiting_s
    )


def _exposed_s(
    traffic_s: Column, beside_s: Column, share: Column = PREFETCH_EXPOSED_SHARE
) -> Column:
    return traffic_s - (1 - share) * np.minimum(traffic_s, beside_s)
