"""Ask the prior about the spans of many tasks at once: whether each fits, and how long it takes."""

from collections.abc import Sequence

import numpy as np

from autotune.priors.columns import Indices, Recipes
from autotune.priors.holdings import holdings_of, layer_counts
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.memory.peak import StageMemory
from autotune.priors.pipeline import pipelines_of, pools_of, stage_of
from autotune.priors.predict import stage_fit_probability
from autotune.priors.rates import achieved_rates, overheads
from autotune.priors.solver.task import Task
from autotune.priors.time.step import UnitTimes
from autotune.priors.time.units import unit_costs, unit_counts

# A pipeline's table has these columns before its counts.
COLUMNS_BEFORE_COUNTS = 4


class SpanCosts:
    """The spans of several tasks, one task's after another's. They share a sharding library."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._problem = problem = tasks[0].problem
        self._recipes = Recipes.of([task.recipe for task in tasks])
        self._task = np.repeat(np.arange(len(tasks)), [len(task.spans) for task in tasks])
        self._stage = np.concatenate([task.spans.stage for task in tasks])
        self._start = np.concatenate([task.spans.start for task in tasks])
        self._size = np.concatenate([task.spans.size for task in tasks])
        self._running = np.array([task.running for task in tasks])

        def of_spans(figures: Sequence[float]) -> np.ndarray:
            return np.array(figures)[self._task]

        self._is_last = self._stage == of_spans([task.recipe.pp - 1 for task in tasks])
        self._is_fixed = of_spans([task.freedom.recompute == "fixed" for task in tasks])
        self._min_fit_probability = of_spans([task.min_fit_probability for task in tasks])
        self._memory_factor = of_spans([task.memory_factor for task in tasks])

        distinct, places = pipelines_of(Layouts(problem, self._recipes))
        pipelines = [distinct[place] for place in places]
        pairs = list(zip(tasks, pipelines, strict=True))
        self._schedule = np.vstack(
            [pipeline.table[task.spans.stage, :COLUMNS_BEFORE_COUNTS] for task, pipeline in pairs]
        )
        self._is_on_pool = {
            pool: np.concatenate(
                [np.isin(task.spans.stage, pipeline.stages_on(name)) for task, pipeline in pairs]
            )
            for name, pool in pools_of(problem.cluster).items()
        }

    def spans_of(self, task: int) -> Indices:
        """Return the numbers that one task's spans have here."""
        return np.flatnonzero(self._task == task)

    def fewest_recomputed(self) -> tuple[Indices, np.ndarray]:
        """Return the fewest layers that each span must recompute to fit, and its use with none.

        A span that never fits has a count above its size. The use is a share of the device.
        """
        on_pools = []
        for pool, is_on in self._is_on_pool.items():
            layouts = Layouts(self._problem, self._recipes.take(self._task[is_on]))
            on_pools.append((pool, np.flatnonzero(is_on), layouts, Activations(layouts)))

        def fit_and_use(recomputed: Indices) -> tuple[np.ndarray, np.ndarray]:
            fits, use = np.ones(len(recomputed), bool), np.zeros(len(recomputed))
            for pool, spans, layouts, activations in on_pools:
                columns = [*self._schedule[spans].T, *self._counts(spans, recomputed[spans])]
                memory = StageMemory(stage_of(layouts, pool, columns), activations)
                chance = stage_fit_probability(memory, self._memory_factor[spans])
                fits[spans] &= chance >= self._min_fit_probability[spans]
                use[spans] = np.maximum(use[spans], memory.needed_bytes / memory.capacity_bytes)
            return fits, use

        # Bisect for all the spans together. Fewer than `low` do not fit, and `high` may.
        fits, use = fit_and_use(np.zeros_like(self._size))
        high = np.where(fits, 0, self._size + 1)
        low = np.where(fits | self._is_fixed, high, 1)
        while np.any(is_open := low < high):
            middle = np.minimum((low + high) // 2, self._size)
            fits, _ = fit_and_use(middle)
            high = np.where(is_open & fits, middle, high)
            low = np.where(is_open & ~fits, middle + 1, low)
        return high, use

    def times_s(self, spans: Indices, recomputed: Indices) -> np.ndarray:
        """Return one micro-batch's time in each of these spans, with so many layers recomputed."""
        problem = self._problem
        layouts = Layouts(problem, self._recipes, typical=bool(problem.job.lengths))
        times_s = np.zeros(len(spans))
        for pool, is_on in self._is_on_pool.items():
            rows = np.flatnonzero(is_on[spans])
            here = spans[rows]
            holdings = holdings_of(problem.workload.stack, self._counts(here, recomputed[rows]))
            counts = unit_counts(pool, holdings, self._is_last[here])
            costs = unit_costs(layouts, list(counts))
            units = UnitTimes(costs, achieved_rates(pool).asynchronous, overheads(problem))
            on_pool_s = units.total_s(list(counts.values()), self._task[here])
            times_s[rows] = np.maximum(times_s[rows], on_pool_s)
        return times_s

    def _counts(self, spans: Indices, recomputed: Indices) -> list[np.ndarray]:
        """Return the columns that `holdings_of` reads."""
        task, start = self._task[spans], self._start[spans]
        at_end = self._running[task, start + self._size[spans]]
        counts = layer_counts(
            self._problem.workload.stack,
            held=at_end - self._running[task, start],
            stored=at_end - self._running[task, start + recomputed],
            is_first=self._stage[spans] == 0,
            is_last=self._is_last[spans],
        )
        _, stored = np.hsplit(counts, 2)
        stored[self._is_fixed[spans]] = 0  # the recipe's own recompute applies to every layer
        return list(np.ascontiguousarray(counts.T))
