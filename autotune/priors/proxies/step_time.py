"""The whole job's step time from its slices: the depth, the pipeline and the network are added."""

import math
from collections.abc import Sequence
from dataclasses import replace

from autotune.priors.columns import Recipes, Tally, as_float
from autotune.priors.layouts import Layouts
from autotune.priors.network import Group, collective_s
from autotune.priors.pipeline import slowest_candidates, stage_at
from autotune.priors.proxies.memory import as_sliced
from autotune.priors.rates import achieved_rates, overheads
from autotune.priors.time.costs import OVERLAP_HIDES
from autotune.priors.time.data_parallel import DataParallel
from autotune.priors.time.optimizer import optimizer_s
from autotune.priors.time.step import exposed_dp_s
from autotune.priors.time.work import step_work
from autotune.rules.proxies import layer_kinds, slices_of, trainer_chunks
from autotune.schema.problem import Problem
from autotune.schema.readings import Cost, Part, Slice
from autotune.schema.recipe import Recipe
from autotune.workload.shard import FP32_BYTES

# The share of an optimizer's step that is clipping. ZeRO-1 deals out only the rest.
CLIPPING_SHARE = 0.3
# The share of a layer's time that is in matmuls which tp's traffic can run beside.
OVERLAP_WINDOW = 0.5


def projected_step_s(problem: Problem, recipe: Recipe, slices: Sequence[Slice]) -> float:
    """Return the step time, given the measurements of `slices_of` the recipe."""
    layouts, framework = Layouts(problem, Recipes.of([recipe])), overheads(problem)
    work = step_work(layouts, slowest_candidates(layouts))
    micro_batches = problem.accumulation_steps(recipe)
    projection = StageProjection(problem, recipe, slices)
    stages = [projection.of_stage(index) for index in range(recipe.pp)]

    slowest_s = max(stage["passes"] for stage in stages)
    issuing_s = work.send_operators * framework.launch_us * 1e-6
    sends_s = micro_batches * (work.send_s * framework.network_factor + issuing_s)
    # While the pipeline fills and drains, the slowest stage waits for one micro-batch's way
    # through the others.
    other_stages_s = (sum(stage["passes"] for stage in stages) - slowest_s) / micro_batches
    bubble_s = work.bubble_share * other_stages_s * (1 + sends_s / slowest_s)
    bubble_s = bubble_s + work.stalled_micro_batches * slowest_s / micro_batches
    after_backward_s = (
        exposed_dp_s(work, framework, stage["dp"], slowest_s / micro_batches) + stage["optimizer"]
        for stage in stages
    )
    return as_float(slowest_s + sends_s + bubble_s) + max(map(as_float, after_backward_s))


class StageProjection:
    """Adds a stage up from the measured parts.

    A tally has the seconds of a step in its "passes" with the collectives that they wait for, in
    the "dp" collectives and in the "optimizer", and the number of "trained" parameters.
    """

    def __init__(self, problem: Problem, recipe: Recipe, slices: Sequence[Slice]) -> None:
        self._problem = problem
        self._recipe = recipe
        self._first_slice = slices[0]
        self._rates = achieved_rates(problem.cluster)
        self._network_factor = overheads(problem).network_factor
        self._kinds = layer_kinds(problem, recipe)
        self._by_kind = {
            kind: self._of_part(part) for one in slices for kind, part in one.layers.items()
        }

    def of_stage(self, index: int) -> Tally:
        """Return the tally of the stage with this number."""
        problem, recipe, measured = self._problem, self._recipe, self._first_slice
        is_first, is_last = index == 0, index == recipe.pp - 1
        total = Tally(passes=0.0, dp=0.0, optimizer=0.0, trained=0)
        if is_first:
            total += self._of_part(measured.embedding)
        if is_last:
            total += self._of_part(measured.head)
        for chunk in trainer_chunks(problem, recipe)[index :: recipe.pp]:
            for number in chunk:
                total += self._by_kind[self._kinds[number]]
        if problem.model.tied_embeddings and is_first != is_last:
            total += self._of_tied_copy(is_last)
        if recipe.optimizer == "muon" and (recipe.balanced_muon or recipe.zero == 1):
            return total + {"optimizer": self._dealt_muon_s(index)}
        return total + {"optimizer": self._optimizer_s() * total["trained"] / measured.trained}

    def _of_tied_copy(self, is_last: bool) -> Tally:
        """Return the extra time of an embedding that both ends of the pipeline hold and sum."""
        devices, trained = self._problem.cluster.devices, self._first_slice.embedding.trained
        size_bytes = trained * (FP32_BYTES if self._recipe.master_weights else 2)
        ends = Group(self._rates, 2, devices - devices // self._recipe.pp)
        sum_s = as_float(ends.all_reduce_s(size_bytes))
        return Tally(trained=trained if is_last else 0, optimizer=sum_s)

    def _optimizer_s(self) -> float:
        """Return the slice's optimizer step, as ZeRO-1 would deal it out at full depth."""
        measured = self._first_slice
        step_s = measured.optimizer.time_s
        if self._recipe.zero == 1:
            at_depth = CLIPPING_SHARE + (1 - CLIPPING_SHARE) * measured.stepped_share_at_depth
            in_slice = CLIPPING_SHARE + (1 - CLIPPING_SHARE) * measured.stepped_share
            step_s *= at_depth / in_slice
        return step_s + self._network_factor * self._collectives_s(measured.optimizer, "tp", "dp")

    def _dealt_muon_s(self, index: int) -> float:
        """Return the slice's optimizer step, grown as the prior's is from the slice to a stage.

        A slice has too few matrices to keep its ranks busy, so the time is not linear in depth.
        """
        problem, measured = self._problem, self._first_slice.optimizer
        slice_recipe = slices_of(problem, self._recipe)[0]
        sliced = as_sliced(problem, slice_recipe)
        on_a_node = math.gcd(sliced.cluster.devices, problem.cluster.devices_on_a_node)
        sliced = replace(sliced, cluster=replace(sliced.cluster, devices_per_node=on_a_node))
        in_slice_s = _predicted_optimizer_s(sliced, replace(slice_recipe, pp=1, bf16_last_layers=0))
        growth = _predicted_optimizer_s(problem, self._recipe, index) / in_slice_s
        # An exchange among the same ranks as cp's or ep's is recorded as theirs.
        traffic_s = self._collectives_s(measured, "dp", "cp", "ep")
        return growth * (measured.time_s + self._network_factor * traffic_s)

    def _of_part(self, part: Part) -> Tally:
        """Return a part's tally. The micro-batches that were left out are like the second."""
        left_out = self._problem.accumulation_steps(self._recipe) - len(part.passes)
        total = Tally(trained=part.trained)
        for number, cost in enumerate(part.passes):
            total += self._of_micro_batch(cost) * (1 + left_out if number == 1 else 1)
        return total

    def _of_micro_batch(self, cost: Cost) -> Tally:
        tp_s = self._network_factor * self._collectives_s(cost, "tp")
        if self._recipe.tp_overlap:
            tp_s -= OVERLAP_HIDES * min(tp_s, OVERLAP_WINDOW * cost.time_s)
        exchanges_s = self._network_factor * self._collectives_s(cost, "cp", "ep")
        return Tally(passes=cost.time_s + tp_s + exchanges_s, dp=self._collectives_s(cost, "dp"))

    def _collectives_s(self, cost: Cost, *purposes: str) -> float:
        return sum(
            collective.calls * collective_s(self._rates, collective)
            for collective in cost.collectives
            if collective.purpose in purposes
        )


def _predicted_optimizer_s(problem: Problem, recipe: Recipe, index: int = 0) -> float:
    stage = stage_at(Layouts(problem, Recipes.of([recipe])), index)
    return as_float(optimizer_s(stage, DataParallel(stage).dense_group))
