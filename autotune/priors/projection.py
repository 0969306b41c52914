"""From a trace and some slices to the whole job: depth, the pipeline's schedule, the network and the allocator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.priors.columns import Recipes, Tally
from autotune.priors.layouts import Layouts
from autotune.priors.memory.peak import PINNED_SHARE, StageMemory, capacity_bytes, reserve_bytes
from autotune.priors.memory.trainer import activations_of
from autotune.priors.network import Group
from autotune.priors.predict import estimate_recipes
from autotune.priors.rates import Rates, achieved_rates, overheads
from autotune.priors.stages import Stage, telling_stages
from autotune.priors.time.layer import OVERLAP_HIDES
from autotune.priors.time.step import exposed_dp_s, step_work
from autotune.rules.proxies import PROXY_MICRO_BATCHES, layer_kinds, slice_layers
from autotune.rules.stages import chunk_layers
from autotune.schema.problem import Problem
from autotune.schema.readings import Collective, Cost, Part, Slice, StageTrace, Trace
from autotune.schema.recipe import Recipe

CLIPPING_SHARE = 0.3  # of an optimizer's step. ZeRO-1 deals out only the rest
OVERLAP_WINDOW = 0.5  # the share of a layer's time in matmuls that tp's traffic can run beside


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Of the fullest rank."""

    peak_bytes: int  # with what the allocator reserves
    needed_bytes: int  # once it has given back all that it can
    capacity_bytes: int

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.capacity_bytes


def traced_memory(problem: Problem, recipe: Recipe, trace: Trace) -> Memory:
    def of_stage(stage: StageTrace) -> tuple[float, float]:
        state_bytes = sum(
            stage.memory_bytes.get(name, 0) for name in ("weights", "gradients", "optimizer")
        )
        return stage.peak_bytes, reserve_bytes(
            problem.cluster, stage.peak_bytes, stage.peak_bytes - state_bytes
        )

    return _memory(Layouts(problem, Recipes.of([recipe])), map(of_stage, trace.stages))


def projected_memory(problem: Problem, recipe: Recipe, of_slice: Recipe, measured: Slice) -> Memory:
    """Where there is no trace: the prediction, off by as much as that of the slice proved to be."""
    built, alone = slice_layers(problem, of_slice), replace(of_slice, pp=1, bf16_last_layers=0)
    cluster = replace(
        problem.cluster, devices=problem.cluster.devices // recipe.pp, devices_per_node=1
    )
    model = replace(
        problem.model,
        layers=len(built),
        dense_layers=sum(number < problem.model.dense_layers for number in built),
        full_attention_layers=min(problem.model.full_attention_layers, len(built)),
    )
    left_out = max(0, problem.accumulation_steps(recipe) - PROXY_MICRO_BATCHES)
    job = replace(
        problem.job,
        global_batch=problem.job.global_batch - left_out * recipe.micro_batch * problem.dp(recipe),
    )
    predicted = estimate_recipes(
        replace(problem, model=model, job=job, cluster=cluster), Recipes.of([alone])
    )
    return predicted_memory(
        problem, recipe, measured.allocated_bytes / float(predicted.allocated_bytes[0])
    )


def predicted_memory(problem: Problem, recipe: Recipe, ratio: float = 1) -> Memory:
    layouts = Layouts(problem, Recipes.of([recipe]))
    activations = activations_of(layouts)

    def of_stage(stage: Stage) -> tuple[float, float]:
        held = StageMemory(layouts, stage, activations)
        passing_bytes = np.maximum(0, held.allocated_bytes - held.state_bytes)
        sizes = (
            held.allocated_bytes,
            reserve_bytes(problem.cluster, held.allocated_bytes, passing_bytes),
        )
        return ratio * _plain(sizes[0]), ratio * _plain(sizes[1])

    return _memory(layouts, map(of_stage, telling_stages(layouts)))


def _memory(layouts: Layouts, stages: Iterable[tuple[float, float]]) -> Memory:
    """From each stage's live tensors and reserve."""
    room = _plain(capacity_bytes(layouts))
    needed, wanted = np.max(
        [(live + PINNED_SHARE * reserve, live + reserve) for live, reserve in stages], axis=0
    )
    return Memory(
        peak_bytes=round(np.clip(room, needed, wanted)),
        needed_bytes=round(needed),
        capacity_bytes=round(room),
    )


def collective_s(rates: Rates, collective: Collective) -> float:
    """Of one call."""
    group = Group(rates, collective.ranks, collective.stride)
    estimates = {
        "all_gather": group.ring_s,
        "reduce_scatter": group.ring_s
        if rates.asynchronous
        else group.all_reduce_s,  # gloo has none of its own
        "all_reduce": group.all_reduce_s,
        "all_to_all": group.all_to_all_s,
        "broadcast": group.broadcast_s,
        "send": group.send_s,
    }
    return _plain(estimates[collective.kind](collective.size_bytes))


def projected_step_s(problem: Problem, recipe: Recipe, slices: Sequence[Slice]) -> float:
    """`slices` are the measurements of `slices_of` the recipe."""
    layouts, framework = Layouts(problem, Recipes.of([recipe])), overheads(problem)
    work, count = step_work(layouts, telling_stages(layouts)), problem.accumulation_steps(recipe)
    costs = [_stage_cost(problem, recipe, slices, stage) for stage in range(recipe.pp)]
    passes_s = [cost["passes"] for cost in costs]
    slowest_s, sends_s = max(passes_s), count * work.send_s * framework.network_factor
    sends_s = sends_s + count * work.send_operators * framework.launch_us * 1e-6
    # While the pipeline fills and drains, the slowest stage waits for one micro-batch's way through the others.
    bubble_s = work.bubble_share * (sum(passes_s) - slowest_s) / count * (1 + sends_s / slowest_s)
    ends_s = (
        exposed_dp_s(work, framework, cost["dp"], slowest_s / count) + cost["optimizer"]
        for cost in costs
    )
    return _plain(slowest_s + sends_s + bubble_s) + max(map(_plain, ends_s))


def _stage_cost(problem: Problem, recipe: Recipe, slices: Sequence[Slice], stage: int) -> Tally:
    """The seconds of a step in its passes with the collectives that they wait for, in dp's, and in the optimizer."""
    rates, factor, first = (
        achieved_rates(problem.cluster),
        overheads(problem).network_factor,
        slices[0],
    )

    def network_s(cost: Cost, *purposes: str) -> float:
        return factor * sum(
            each.calls * collective_s(rates, each)
            for each in cost.collectives
            if each.purpose in purposes
        )

    def of_pass(cost: Cost) -> Tally:
        hidden_s = (
            recipe.tp_overlap
            * OVERLAP_HIDES
            * min(network_s(cost, "tp"), OVERLAP_WINDOW * cost.time_s)
        )
        return Tally(
            passes=cost.time_s + network_s(cost, "tp", "cp", "ep") - hidden_s,
            dp=network_s(cost, "dp") / factor,
        )

    def of_part(part: Part) -> Tally:
        """The micro-batches that were left out are as the second."""
        total, left_out = (
            Tally(trained=part.trained),
            problem.accumulation_steps(recipe) - len(part.passes),
        )
        for number, cost in enumerate(part.passes):
            total += of_pass(cost) * (1 + left_out * (number == 1))
        return total

    kinds, chunks = (
        layer_kinds(problem, recipe),
        chunk_layers(problem.model, problem.job.seq_len, recipe.pp * recipe.vpp),
    )
    layers = {kind: of_part(part) for each in slices for kind, part in each.layers.items()}
    total = of_part(first.embedding) * (stage == 0) + of_part(first.head) * (stage == recipe.pp - 1)
    for number in (number for chunk in chunks[stage :: recipe.pp] for number in chunk):
        total += layers[kinds[number]]
    if (
        problem.model.tied_embeddings and recipe.pp > 1 and stage in (0, recipe.pp - 1)
    ):  # each end has the table
        table_bytes = first.embedding.trained * (4 if recipe.master_weights else 2)
        ends = Group(rates, 2, problem.cluster.devices - problem.cluster.devices // recipe.pp)
        total += {
            "trained": first.embedding.trained * (stage > 0),
            "optimizer": _plain(ends.all_reduce_s(table_bytes)),
        }

    def per_element(stepped_share: float) -> float:
        return CLIPPING_SHARE + (1 - CLIPPING_SHARE) * stepped_share if recipe.zero == 1 else 1

    step_s = (
        first.optimizer.time_s
        * per_element(first.stepped_share_at_depth)
        / per_element(first.stepped_share)
    )
    step_s += network_s(first.optimizer, "tp", "dp")
    return Tally(total + {"optimizer": step_s * total["trained"] / first.trained})


def _plain(column: object) -> float:
    return float(np.squeeze(np.asarray(column)))
