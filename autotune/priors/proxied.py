"""A trial's outcome, from as much as its proxies gave. The prior fills in the rest, and the evidence says so."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.projection import (
    Memory,
    predicted_memory,
    projected_memory,
    projected_step_s,
    traced_memory,
)
from autotune.priors.rates import achieved_rates
from autotune.rules.proxies import slices_of
from autotune.schema.outcome import Evidence, Figures, Outcome, spread_of
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.readings import Slice, Trace
from autotune.schema.recipe import Recipe
from autotune.schema.run import Started
from autotune.schema.units import format_bytes


@dataclass(frozen=True, kw_only=True)
class Proxied:
    problem: Problem
    recipe: Recipe
    prediction: Prediction
    trace: Trace | None = None
    slices: Sequence[Slice] = ()  # all of `slices_of` the recipe, or none
    started: Started | None = None  # of one of them

    def outcome(self) -> Outcome:
        problem, cluster = self.problem, self.problem.cluster
        (memory, evidence), estimates = (
            self._memory(),
            estimate_recipes(problem, Recipes.of([self.recipe])),
        )
        outcome = Outcome(
            status="oom",
            trace=self.trace,
            device_name=self.started.device_name if self.started else None,
        )
        if not memory.fits:
            sizes = f"{format_bytes(memory.needed_bytes)} ({evidence}), and has room for {format_bytes(memory.capacity_bytes)}"
            message = f"The fullest rank needs {sizes}."
            return replace(
                outcome, message=message, needed_bytes=memory.needed_bytes, needed_evidence=evidence
            )
        host_bytes, disk_bytes = round(estimates.host_bytes[0]), round(estimates.disk_bytes[0])
        for key, needed, room in (
            ("host_memory", host_bytes, cluster.host_capacity_bytes),
            ("disk", disk_bytes, cluster.disk_bytes),
        ):
            if room and needed > room:
                message = f"A node offloads {format_bytes(needed)} (predicted), over cluster.{key}={format_bytes(room)}."
                return replace(outcome, message=message, of_host=True, needed_evidence="predicted")

        step_s = (
            projected_step_s(problem, self.recipe, self.slices)
            if self.slices
            else self.prediction.step_time_s
        )
        speed = problem.tokens_per_s_per_device(step_s)
        stated_peak = achieved_rates(cluster).peak_flops_per_s(problem.multiplies_in(self.recipe))
        figures = Figures(
            step_time_s=step_s,
            step_time_spread_s=self._spread_s(step_s),
            tokens_per_s_per_device=speed,
            mfu=speed
            * problem.flops_per_token
            / (self.started.peak_flops_per_s if self.started else stated_peak),
            peak_bytes=memory.peak_bytes,
            time_evidence="projected" if self.slices else "predicted",
            memory_evidence=evidence,
            host_bytes=host_bytes,
            disk_bytes=disk_bytes,
        )
        return replace(outcome, status="ok", figures=figures)

    def _memory(self) -> tuple[Memory, Evidence]:
        problem, recipe = self.problem, self.recipe
        if self.trace:
            return traced_memory(problem, recipe, self.trace), "traced"
        if self.slices:
            return projected_memory(
                problem, recipe, slices_of(problem, recipe)[0], self.slices[0]
            ), "projected"
        return predicted_memory(problem, recipe), "predicted"

    def _spread_s(self, step_s: float) -> float | None:
        """The same share of a step as in the slice."""
        times_s = self.slices[0].step_times_s if self.slices else ()
        spread_s = spread_of(times_s)
        return spread_s and spread_s * step_s / statistics.median(times_s)
