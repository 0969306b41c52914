"""The work of a step, from physics alone. step.py lays it out with a framework's overheads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations, StageActivations
from autotune.priors.network import Group
from autotune.priors.pipeline import all_layers, stage_at
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import Holding, Stage
from autotune.priors.time.costs import filed_under
from autotune.priors.time.data_parallel import DataParallel
from autotune.priors.time.generation import generation_work
from autotune.priors.time.hooks import hook_operators
from autotune.priors.time.layer import LayerCosts
from autotune.priors.time.offload import host_link_s, host_step_s, streaming_s
from autotune.priors.time.optimizer import optimizer_s
from autotune.schema.cluster import Cluster
from autotune.schema.recipe import fields_read_by
from autotune.workload.stack import Layer

ZERO_BUBBLE_SHARE = 1 / 3  # of 1F1B's bubble
OPERATORS_PER_SEND = 25  # the host waits for a stage's receive, and so falls behind
BACKWARD_SHARE = 2 / 3  # of a micro-batch's time


class Unit(NamedTuple):
    """A kind of layer, or with no layer the head, on one kind of device."""

    cluster: Cluster
    layer: Layer | None
    quantised: bool = True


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
    bubble_share: Column
    """How much of one micro-batch's way through the other stages the slowest stage waits for."""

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

    stage_units = [_units(stage.cluster, stage.holdings, stage.last) for stage in stages]
    model_units = _units(cluster, all_layers(layouts), has_head=np.True_)
    units = list(dict.fromkeys(unit for held in (model_units, *stage_units) for unit in held))

    weights = _weight_work(layouts)
    node_link_bytes_per_s = rates.host_bytes_per_s * cluster.devices_on_a_node
    link_slowdown = rates.slowdown_by_tiers(host_bytes, node_link_bytes_per_s)
    step_slowdown = rates.slowdown_by_tiers(host_bytes, rates.host_step_bytes_per_s)
    is_zero_bubble = layouts.recipes.have("pp_schedule", "zero_bubble")
    generation = generation_work(layouts)
    return StepWork(
        unit_costs=_unit_costs(layouts, units),
        stage_counts=[[held.get(unit, 0) for unit in units] for held in stage_units],
        model_counts=[model_units.get(unit, 0) for unit in units],
        micro_batches=layouts.micro_batches,
        send_s=_send_s(layouts),
        send_operators=when((layouts.pp > 1) & (layouts.vpp == 1), OPERATORS_PER_SEND),
        bubble_share=np.where(is_zero_bubble, ZERO_BUBBLE_SHARE, 1) / layouts.vpp,
        dp_s=weights["dp"],
        dp_window=_dp_window(layouts),
        prefetches=_meets_each_micro_batch(layouts) & rates.asynchronous,
        straggling=_straggling(layouts),
        copying_s=weights["copying"],
        optimizer_s=weights["optimizer"],
        generation_s=generation.device_s,
        generation_operators=generation.operators,
        generation_network_s=generation.network_s,
        streaming_s=(weights["streaming"] + _activation_streaming_s(layouts)) * link_slowdown,
        host_step_s=weights["host_link"] + weights["host_step"] * step_slowdown,
        host_step_window=when(layouts.steps_in_backward & rates.asynchronous, BACKWARD_SHARE),
        asynchronous=rates.asynchronous,
    )


def _units(cluster: Cluster, holdings: Sequence[Holding], has_head: Column) -> dict[Unit, Column]:
    """Return how many of each unit these layers and perhaps the head come to."""
    counts = {}
    for holding in holdings:
        counts[Unit(cluster, holding.layer)] = holding.layers - holding.bf16_layers
        if np.any(holding.bf16_layers):
            counts[Unit(cluster, holding.layer, quantised=False)] = holding.bf16_layers
    counts[Unit(cluster, layer=None)] = when(has_head, 1)
    return counts


def _unit_costs(layouts: Layouts, units: Sequence[Unit]) -> list[Tally]:
    """Return what one micro-batch costs in each unit, over all its passes."""
    mixed, mixes = layouts.layer_mixes
    passes = layouts.problem.workload.passes
    costs_by_cluster = {
        cluster: [LayerCosts(mixed, achieved_rates(cluster), one_pass) for one_pass in passes]
        for cluster in {unit.cluster for unit in units}
    }

    def cost_of(unit: Unit) -> Tally:
        total = Tally()
        for one_pass, costs in zip(passes, costs_by_cluster[unit.cluster], strict=True):
            if unit.layer is None:
                cost = costs.of_head().take(mixes)
            else:
                cost = costs.of_layer(unit.layer, quantised=unit.quantised).take(mixes)
                cost += {"operators": hook_operators(layouts, unit.layer)}
            total += filed_under("reference", cost) if one_pass.is_reference else cost
        return total

    return [cost_of(unit) for unit in units]


def _weight_work(layouts: Layouts) -> Tally:
    """Return the seconds that the first stage spends on its weights.

    That stage ends its backward last, so its gradients are the ones that a step waits for.
    """
    mixed, mixes = layouts.distinct(fields_read_by("weights"))
    stage = stage_at(mixed, 0)
    data_parallel = DataParallel(stage)
    work = Tally(
        dp=data_parallel.collectives_s(),
        copying=data_parallel.copying_s(),
        optimizer=optimizer_s(stage, data_parallel.dense_group),
        streaming=streaming_s(stage, data_parallel.gathers),
        host_link=host_link_s(stage),
        host_step=host_step_s(stage),
    )
    return work.take(mixes)


def _activation_streaming_s(layouts: Layouts) -> Column:
    """Return the time for which offloaded activations go to the host and come back."""
    offloads = layouts.offloads("activations")
    if not np.any(offloads):
        return 0.0
    held = StageActivations(stage_at(layouts, 0), Activations(layouts))
    size_bytes = 2 * layouts.micro_batches * held.one_micro_batch
    return when(offloads, size_bytes / achieved_rates(layouts.problem.cluster).host_bytes_per_s)


def _send_s(layouts: Layouts) -> Column:
    """Return the time for which a stage passes on a micro-batch's activations and gradients."""
    if np.all(layouts.pp == 1):
        return 0.0
    cluster, hidden = layouts.problem.cluster, layouts.problem.workload.stack.hidden
    neighbours = Group(achieved_rates(cluster), layouts.pp, cluster.devices / layouts.pp)
    share_s = neighbours.send_s(layouts.tokens * hidden * layouts.compute_bytes / layouts.tp)
    shares_per_rank = layouts.tp / layouts.pipeline_runtime.senders_of_one_activation(layouts)
    # An interleaved stage has another chunk to work on meanwhile, which hides most of a send.
    exposed_chunks = np.where(layouts.vpp > 1, layouts.vpp / 4, 1)
    return 2 * share_s * shares_per_rank * exposed_chunks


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
