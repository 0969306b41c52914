"""The work of a step, from physics alone. step.py lays it out with a framework's overheads."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations, StageActivations
from autotune.priors.network import Group
from autotune.priors.pipeline import heaviest_candidates, layers_by_pool, pools_of
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import Stage
from autotune.priors.techniques import technique_of
from autotune.priors.time.data_parallel import DataParallel
from autotune.priors.time.generation import generation_work
from autotune.priors.time.interleaving import BACKWARD_SHARE, stalled_micro_batches
from autotune.priors.time.offload import host_link_s, host_step_s, streaming_s
from autotune.priors.time.optimizer import optimizer_s
from autotune.priors.time.techniques import with_technique
from autotune.priors.time.units import Unit, unit_costs, unit_counts
from autotune.schema.cluster import Cluster
from autotune.schema.placement import placement_of
from autotune.schema.recipe import fields_read_by

ZERO_BUBBLE_SHARE = 1 / 3  # of 1F1B's bubble
OPERATORS_PER_SEND = 25  # the host waits for a stage's receive, and so falls behind


@dataclass(frozen=True, kw_only=True)
class StepWork:
    """Seconds and counts of operators. A figure is for the whole step unless it says otherwise."""

    unit_costs: list[Tally]
    """What one micro-batch costs in each kind of layer, and in the head."""
    stage_counts: list[list[Column]]
    """For each stage that may be the slowest, how many it holds of each of those units."""
    model_counts: list[Column]
    """The same, for all the stages together."""
    micro_batches: Column

    send_s: Column
    """One micro-batch's traffic between a stage and its neighbours."""
    send_operators: Column
    pool_link_s: Column
    """How long one micro-batch occupies the link between pools, hidden or not."""
    bubble_share: Column
    """How much of one micro-batch's way through the other stages the slowest stage waits for."""
    stalled_micro_batches: Column
    """How many of its own micro-batches' time it also waits, since chunks are unequal."""

    dp_s: Column
    dp_window: Column
    """The micro-batches that the data-parallel collectives can run beside."""
    prefetches: Column
    """Whether they go layer by layer, and not in one piece a step."""
    straggling: Column
    """The share by which the rank with the longest sequences is behind the average one."""
    copying_s: Column
    optimizer_s: Column

    generation_s: Column
    generation_operators: Column
    generation_network_s: Column

    streaming_s: Column
    host_step_s: Column
    host_step_window: Column
    """The share of a micro-batch that the host's step can run beside."""
    asynchronous: Column


def step_work(layouts: Layouts, stages: Sequence[Stage], host_bytes: Column = 0) -> StepWork:
    """Return the work of a step, given the stages that may be the slowest.

    `host_bytes` is what a node offloads to its memory, which decides how many of its tiers it uses.
    """
    problem, cluster = layouts.problem, layouts.problem.cluster
    rates = achieved_rates(cluster)
    if problem.job.lengths:
        layouts = Layouts(problem, layouts.recipes, typical=True)

    stage_units = [unit_counts(stage.cluster, stage.holdings, stage.last) for stage in stages]
    model_units: dict[Unit, Column] = {}
    for pool, holdings, has_head in layers_by_pool(layouts):
        model_units |= unit_counts(pool, holdings, has_head)
    units = list(dict.fromkeys(unit for held in (model_units, *stage_units) for unit in held))

    costs, weights = _costs(layouts, units)
    node_link_bytes_per_s = rates.host_bytes_per_s * cluster.devices_on_a_node
    link_slowdown = rates.slowdown_by_tiers(host_bytes, node_link_bytes_per_s)
    step_slowdown = rates.slowdown_by_tiers(host_bytes, rates.host_step_bytes_per_s)
    is_zero_bubble = layouts.recipes.have("pp_schedule", "zero_bubble")
    generation = generation_work(layouts)
    between_pools_s = _one_send_between_pools_s(layouts)
    one_send_s = np.maximum(_one_send_s(layouts, pools_of(cluster).values()), between_pools_s)
    # An interleaved stage has another chunk to work on meanwhile, which hides most of a send.
    exposed_chunks = np.where(layouts.vpp > 1, layouts.vpp / 4, 1)
    return StepWork(
        unit_costs=costs,
        stage_counts=[[held.get(unit, 0) for unit in units] for held in stage_units],
        model_counts=[model_units.get(unit, 0) for unit in units],
        micro_batches=layouts.micro_batches,
        send_s=2 * one_send_s * exposed_chunks,
        pool_link_s=layouts.vpp * between_pools_s,
        send_operators=when((layouts.pp > 1) & (layouts.vpp == 1), OPERATORS_PER_SEND),
        bubble_share=np.where(is_zero_bubble, ZERO_BUBBLE_SHARE, 1) / layouts.vpp,
        stalled_micro_batches=stalled_micro_batches(layouts),
        dp_s=weights["dp"],
        dp_window=_dp_window(layouts),
        prefetches=_meets_each_micro_batch(layouts) & rates.asynchronous,
        straggling=_straggling(layouts),
        copying_s=weights["copying"],
        optimizer_s=weights["optimizer"],
        generation_s=generation.device_s,
        generation_operators=generation.operators,
        generation_network_s=generation.network_s,
        streaming_s=weights["streaming"] * link_slowdown,
        host_step_s=weights["host_link"] + weights["host_step"] * step_slowdown,
        host_step_window=when(layouts.steps_in_backward & rates.asynchronous, BACKWARD_SHARE),
        asynchronous=rates.asynchronous,
    )


def _costs(layouts: Layouts, units: Sequence[Unit]) -> tuple[list[Tally], Tally]:
    """Return each unit's cost and the work on the weights. An emulated technique saves on none."""
    costs = unit_costs(layouts, units)
    weights = _weight_work(layouts) + {"streaming": _activation_streaming_s(layouts)}
    technique = technique_of(layouts)
    if technique is None or not technique.is_emulated:
        return costs, weights
    problem, recipes = layouts.problem, layouts.recipes.with_values({"technique": None})
    plain = Layouts(problem, recipes, typical=bool(problem.job.lengths))
    plain_costs, plain_weights = _costs(plain, units)
    return list(map(Tally.at_least, costs, plain_costs)), weights.at_least(plain_weights)


def _weight_work(layouts: Layouts) -> Tally:
    """Return the seconds that a step waits for each kind of work on the weights."""
    mixed, mixes = layouts.distinct(fields_read_by("weights"))
    longest, *others = map(_weight_work_of, heaviest_candidates(mixed))
    for work in others:
        longest = longest.at_least(work)
    return longest.take(mixes)


def _weight_work_of(stage: Stage) -> Tally:
    data_parallel = DataParallel(stage)
    collectives_s = data_parallel.collectives_s()
    # Replicas on unlike pools reduce their gradients over the link between pools.
    cluster = stage.layouts.problem.cluster
    if np.any(stage.parts > 1):
        part_devices = when(stage.parts > 1, cluster.devices / stage.layouts.pp / stage.parts)
        across = cluster.across_pools(str(stage.cluster.name))
        for devices in set(np.unique(part_devices)) - {0}:
            part = replace(across, devices=math.gcd(int(devices), across.devices_on_a_node))
            across_s = DataParallel(replace(stage, cluster=part)).collectives_s()
            collectives_s = np.where(part_devices == devices, across_s, collectives_s)
    work = Tally(
        dp=collectives_s,
        copying=data_parallel.copying_s(),
        optimizer=optimizer_s(stage, data_parallel.dense_group),
        streaming=streaming_s(stage, data_parallel.gathers),
        host_link=host_link_s(stage),
        host_step=host_step_s(stage),
    )
    return with_technique(stage, work)


def _activation_streaming_s(layouts: Layouts) -> Column:
    """Return the time for which offloaded activations go to the host and come back."""
    offloads = layouts.offloads("activations")
    if not np.any(offloads):
        return 0.0
    activations, longest_s = Activations(layouts), 0.0
    for stage in heaviest_candidates(layouts):
        held = StageActivations(stage, activations)
        size_bytes = 2 * layouts.micro_batches * held.one_micro_batch * held.offloaded_share
        stage_s = size_bytes / achieved_rates(stage.cluster).host_bytes_per_s
        longest_s = np.maximum(longest_s, stage_s)
    return when(offloads, longest_s)


def _one_send_s(layouts: Layouts, clusters: Iterable[Cluster]) -> Column:
    """Return the time to pass on one activation, over the slowest of these clusters' links."""
    if np.all(layouts.pp == 1):
        return 0.0
    problem = layouts.problem
    size_bytes = layouts.tokens * problem.workload.stack.hidden * layouts.compute_bytes / layouts.tp
    stride = problem.cluster.devices / layouts.pp
    hops = (Group(achieved_rates(cluster), layouts.pp, stride) for cluster in clusters)
    share_s = reduce(np.maximum, (hop.send_s(size_bytes) for hop in hops))
    return share_s * (layouts.tp / layouts.pipeline_runtime.senders_of_one_activation(layouts))


def _one_send_between_pools_s(layouts: Layouts) -> Column:
    """Return the same for the link between pools, or 0 if no replica's pipeline takes it."""
    cluster = layouts.problem.cluster
    if not cluster.pools:
        return 0.0

    def changes_pool(pp: int, stage_devices: str | None) -> bool:
        return len(set(placement_of(cluster, pp, stage_devices))) > 1

    send_s = _one_send_s(layouts, map(cluster.across_pools, cluster.pool_names))
    return when(layouts.for_each_mix(("pp", "stage_devices"), changes_pool), send_s)


def _dp_window(layouts: Layouts) -> Column:
    """Return how many micro-batches the data-parallel collectives can run beside."""
    sharding = layouts.sharding
    # Interleaving ends the backward of the later chunks early.
    last_round = 1 + (layouts.pp - 1) * (1 - 1 / layouts.vpp)
    once_a_step = when(~sharding.sums_late, last_round)
    window = np.where(_meets_each_micro_batch(layouts), layouts.micro_batches, once_a_step)
    return when(layouts.recipes.have("dp_overlap", True) & ~layouts.offloads_per_tensor, window)


def _meets_each_micro_batch(layouts: Layouts) -> Column:
    """Return whether the data-parallel ranks have collectives in every micro-batch."""
    sharding = layouts.sharding
    gathers = sharding.gathers_each_pass & sharding.stores_shards
    return sharding.reduces_each_micro_batch | gathers


def _straggling(layouts: Layouts) -> Column:
    """Return the share by which ranks wait for the one with the longest sequences."""
    lengths = layouts.problem.job.padded
    if not lengths or layouts.problem.job.group_by_length:
        return 0.0
    sequences_at_once = layouts.micro_batch * layouts.peers / layouts.cp
    counts, mixes = np.unique(sequences_at_once, return_inverse=True)
    longest = np.array([lengths.longest_of(count) for count in counts])[mixes]
    # If the ranks meet only once a step, luck evens out over the micro-batches.
    meets_each_time = _meets_each_micro_batch(layouts)
    return (longest / layouts.seq_len - 1) / np.where(
        meets_each_time, 1, layouts.micro_batches**0.5
    )
