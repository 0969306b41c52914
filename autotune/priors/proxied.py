"""A trial's outcome, from as much as its trace and slices gave. The prior fills in the rest."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.frameworks.native.limits import left_to_transformers
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.proxies.memory import (
    RankMemory,
    predicted_memory,
    projected_memory,
    traced_memory,
)
from autotune.priors.proxies.step_time import projected_step_s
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
    """What the proxies of one recipe have reported."""

    problem: Problem
    recipe: Recipe
    prediction: Prediction
    trace: Trace | None = None
    slices: Sequence[Slice] = ()
    """All of `slices_of` the recipe, or none."""
    started: Started | None = None
    """The event with which one of the slices began."""

    def outcome(self) -> Outcome:
        """Return the outcome of the whole job. Its evidence says where each figure comes from."""
        memory, evidence = self._memory()
        device_name = self.started.device_name if self.started else None
        out_of_memory = Outcome(status="oom", trace=self.trace, device_name=device_name)
        if not memory.fits:
            return replace(
                out_of_memory,
                message=f"The fullest rank needs {format_bytes(memory.needed_bytes)} ({evidence}), "
                f"and has room for {format_bytes(memory.capacity_bytes)}.",
                needed_bytes=memory.needed_bytes,
                needed_evidence=evidence,
            )

        estimates = estimate_recipes(self.problem, Recipes.of([self.recipe]))
        host_bytes, disk_bytes = round(estimates.host_bytes[0]), round(estimates.disk_bytes[0])
        overflow = self._offload_overflow(host_bytes, disk_bytes)
        if overflow:
            return replace(
                out_of_memory, message=overflow, of_host=True, needed_evidence="predicted"
            )

        step_s = self._step_s()
        speed = self.problem.tokens_per_s_per_device(step_s)
        figures = Figures(
            step_time_s=step_s,
            step_time_spread_s=self._spread_s(step_s),
            tokens_per_s_per_device=speed,
            mfu=speed * self.problem.flops_per_token / self._peak_flops_per_s(),
            peak_bytes=memory.peak_bytes,
            time_evidence="projected" if self.slices else "predicted",
            memory_evidence=evidence,
            host_bytes=host_bytes,
            disk_bytes=disk_bytes,
        )
        return Outcome(status="ok", figures=figures, trace=self.trace, device_name=device_name)

    def _memory(self) -> tuple[RankMemory, Evidence]:
        problem, recipe = self.problem, self.recipe
        if self.trace:
            return traced_memory(problem, recipe, self.trace), "traced"
        # The flat keys can describe a slice of the built-in trainer's models only.
        if self.slices and not left_to_transformers(problem):
            slice_recipe = slices_of(problem, recipe)[0]
            return projected_memory(problem, recipe, slice_recipe, self.slices[0]), "projected"
        return predicted_memory(problem, recipe), "predicted"

    def _offload_overflow(self, host_bytes: int, disk_bytes: int) -> str | None:
        """Return a message if a node's memory or its disk cannot hold what is offloaded."""
        cluster = self.problem.cluster
        for key, needed_bytes, limit_bytes in (
            ("host_memory", host_bytes, cluster.host_capacity_bytes),
            ("disk", disk_bytes, cluster.disk_bytes),
        ):
            if limit_bytes and needed_bytes > limit_bytes:
                return (
                    f"A node offloads {format_bytes(needed_bytes)} (predicted), "
                    f"over cluster.{key}={format_bytes(limit_bytes)}."
                )
        return None

    def _step_s(self) -> float:
        if self.slices:
            return projected_step_s(self.problem, self.recipe, self.slices)
        return self.prediction.step_time_s

    def _peak_flops_per_s(self) -> float:
        if self.started:
            return self.started.peak_flops_per_s
        precision = self.problem.multiplies_in(self.recipe)
        return achieved_rates(self.problem.cluster).peak_flops_per_s(precision)

    def _spread_s(self, step_s: float) -> float | None:
        """Return the spread of the step time, as the same share of a step as in the slice."""
        times_s = self.slices[0].step_times_s if self.slices else ()
        spread_s = spread_of(times_s)
        if spread_s is None:
            return None
        return spread_s * step_s / statistics.median(times_s)
