"""Find the smallest change of each kind after which, by the prior, something fits."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from autotune.frameworks.legality import check_trials_can_run, stays_expressible, unlaunchable
from autotune.inputs.sizes import parse_bytes
from autotune.planning.estimate import Estimate
from autotune.planning.ranker import Ranker
from autotune.planning.ranking import Ranking
from autotune.priors.columns import Indices, Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.uncertainty import HOST_MEMORY_ERROR, capacity_to_fit
from autotune.rules.recipes import RULES
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.pools import with_pools, with_settings
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, as_typed, fields_that
from autotune.schema.request import Request
from autotune.schema.units import GIB, MIB

SAFE_FIT_PROBABILITY = 0.9
# A node's capacity over what is offloaded to it, to be very sure and fairly sure that it fits.
HOST_HEADROOM = capacity_to_fit(1, 0.999, HOST_MEMORY_ERROR)
LEAST_HOST_HEADROOM = capacity_to_fit(1, 0.95, HOST_MEMORY_ERROR)
NO_LIMIT_BYTES = 2**50
MOST_DEVICES = 2**15
MOST_DEVICE_COUNTS_TRIED = 8
SHORTEST_SEQ_LEN = 64

# For each field that can only cost memory, the value that costs least. It keeps searches short.
LOWEST_MEMORY: Axes = {
    "micro_batch": (1,),
    "vpp": (1,),
    "tp_overlap": (False,),
    "shard_group": (None,),
}
MEMORY_SAVING_FIELDS = fields_that(lambda declared: declared.saves_memory)
STEP_IN_BACKWARD: Axes = {"optimizer_in_backward": (True,), "micro_batch": None}
SMALLER_OPTIMIZERS: tuple[Axes, ...] = (
    {"optimizer": ("adamw8bit",)},
    {"master_weights": (False,)},
    {"optimizer": ("adamw8bit",), "master_weights": (False,)},
    {"optimizer": ("galore8bit",)},
    {"optimizer": ("galore8bit",), "master_weights": (False,)},
)
OPTIMIZER_CHANGES = (
    *SMALLER_OPTIMIZERS,
    STEP_IN_BACKWARD,
    *(changes | STEP_IN_BACKWARD for changes in SMALLER_OPTIMIZERS),
)
CHANGES_THE_TRAINING = "which changes the training"


class Suggestion(NamedTuple):
    """A change of settings, and the fastest recipe that then fits."""

    overrides: str
    remark: str
    estimate: Estimate


class Suggester:
    """Finds suggestions for a request in which nothing fits."""

    def __init__(self, request: Request, ranker: Ranker) -> None:
        self._problem = request.problem
        self._axes = request.axes
        self._min_fit_probability = max(SAFE_FIT_PROBABILITY, request.search.likely_to_fit)
        self.low_memory_axes = _low_memory_axes(request, ranker)
        self._ranker = ranker
        # If the built-in trainer can run what was asked for, it must run what is suggested too.
        if self._problem.framework.built_in and _is_trainable(self._problem, self.low_memory_axes):
            self._ranker = replace(ranker, for_trials=True)
        self._needs_an_export = _has_an_export(self._problem, self.low_memory_axes, ranker)

    def with_no_limit(self) -> Estimate | None:
        """Return the fastest recipe on devices with unlimited memory."""
        return self._fastest(self._with_cluster(memory_bytes=NO_LIMIT_BYTES), self._axes)

    def more_memory(self, smallest: Estimate) -> Suggestion:
        """Return the least device memory in which the lowest-memory recipe safely fits."""
        size = _rounded_up(self._enough_memory_bytes(smallest))
        problem = self._with_cluster(memory_bytes=parse_bytes("cluster.memory", size))
        return Suggestion(
            f"cluster.memory={size}",
            "the smallest memory that would do safely",
            self._fastest(problem, self._axes) or smallest,
        )

    def other_changes(self) -> list[Suggestion]:
        """Return a suggestion of each other kind that helps. Those that change the job are last."""
        suggestions = [
            self._frozen_weights_in_16_bits(),
            self._low_memory_recipe(),
            self._offloadable_optimizer(),
            self._offload(),
            self._more_host_memory(),
            self._more_disk(),
            self._more_devices(),
            *self._optimizer_changes(),
            self._adapter(),
            self._shorter_sequences(),
        ]
        return [suggestion for suggestion in suggestions if suggestion]

    # Changes to the recipe.

    def _low_memory_recipe(self) -> Suggestion | None:
        """Open the one narrowed field that gives the fastest recipe, or else all of them."""
        remark = "which needs less memory"
        reopened = self._reopened_axes()
        of_one_field = (self._with_axes({field: None}, remark) for field in reopened)
        if found := list(filter(None, of_one_field)):
            return max(found, key=lambda suggestion: suggestion.estimate.tokens_per_s)
        return self._with_axes(reopened, remark) if len(reopened) > 1 else None

    def _offloadable_optimizer(self) -> Suggestion | None:
        if not self._axes["optimizer"]:
            return None
        return self._with_axes({"optimizer": ("adamw",)}, "whose state can be offloaded")

    def _offload(self) -> Suggestion | None:
        if self._axes["offload"] is None:
            return None  # every offload has been searched
        least_first = RULES["offload"](self._problem).searched or ()
        for other_changes in ({}, self._reopened_axes()):
            for offload in least_first[1:]:
                changes = other_changes | {"offload": (offload,)}
                if suggestion := self._with_axes(changes, "which offloads to the host"):
                    return suggestion
        return None

    def _reopened_axes(self) -> Axes:
        """Return open axes for the memory-saving fields that the request narrows."""
        return {field: None for field in MEMORY_SAVING_FIELDS if self._axes[field] is not None}

    def _with_axes(self, changes: Axes, remark: str) -> Suggestion | None:
        """Suggest the fastest recipe that fits, with these axes in place of those asked for."""
        found = self._best(self._problem, changes)
        if not found:
            return None
        default = self._problem.framework.default_recipe
        overrides = []
        for field in changes:
            value = getattr(found.recipe, field)
            if value not in (self._axes[field] or [getattr(default, field)]):
                overrides.append(f"recipe.{field}={as_typed(value)}")
        return Suggestion(" ".join(overrides), remark, found)

    # Changes to the cluster.

    def _enough_memory_bytes(self, smallest: Estimate) -> float:
        """Find the size by trying, since the runtime's share grows with the memory."""
        recipes = Recipes.of([smallest.recipe])
        peak_bytes = smallest.prediction.peak_bytes
        safe = self._min_fit_probability
        estimates = estimate_recipes(self._problem, recipes)
        size_bytes = float(capacity_to_fit(peak_bytes, safe, estimates.memory_error[0]))
        while estimates.fit_probability[0] < safe and size_bytes < 4 * peak_bytes:
            size_bytes *= 1.005
            problem = self._with_cluster(memory_bytes=round(size_bytes))
            estimates = estimate_recipes(problem, recipes)
        return size_bytes

    def _more_host_memory(self) -> Suggestion | None:
        may_offload = self._axes["offload"] not in ((), ("none",))
        if may_offload and self._problem.cluster.host_memory_bytes:
            return self._least_capacity("host_memory", "host_bytes", host_tiers=())
        return None

    def _more_disk(self) -> Suggestion | None:
        offloads = self._axes["offload"]
        if offloads is None or any("disk" in str(offload) for offload in offloads):
            return self._least_capacity("disk", "disk_bytes")
        return None

    def _least_capacity(self, setting: str, column: str, **changes: Any) -> Suggestion | None:
        """Suggest the least `cluster.SETTING` that holds this column of the estimates."""
        attribute = f"{setting}_bytes"
        unlimited = self._with_cluster(**{attribute: NO_LIMIT_BYTES}, **changes)
        fitting = self._fitting(unlimited, self.low_memory_axes)
        if not fitting:
            return None
        ranking, rows = fitting
        needed_bytes = max(1, getattr(ranking.estimates, column)[rows].min())
        # A recipe that barely fits the device can take little risk on the host.
        for headroom in (LEAST_HOST_HEADROOM, HOST_HEADROOM):
            size = _rounded_up(headroom * needed_bytes)
            if found := self._best(self._with_cluster(**{attribute: parse_bytes(setting, size)})):
                return Suggestion(f"cluster.{setting}={size}", "to offload to", found)
        return None

    def _more_devices(self) -> Suggestion | None:
        """Find the fewest devices by doubling, and then by trying counts that it passed over."""
        if self._problem.cluster.pools:
            return self._larger_pools()
        too_few = self._problem.cluster.devices
        while (devices := _in_whole_nodes(2 * too_few, self._problem.cluster)) <= MOST_DEVICES:
            if enough := self._on_devices(devices):
                return self._fewest_between(too_few, devices) or enough
            too_few = devices
        return None

    def _larger_pools(self) -> Suggestion | None:
        """Double every pool of a mixed cluster, in whole nodes, until the job fits."""
        cluster, job = self._problem.cluster, self._problem.job
        while 2 * cluster.devices <= MOST_DEVICES:
            pools = [
                replace(pool, devices=_in_whole_nodes(2 * pool.devices, pool))
                for pool in cluster.pools
            ]
            cluster = with_pools(cluster, pools)
            batch = math.ceil(job.global_batch / cluster.devices) * cluster.devices
            problem = replace(self._with_job(global_batch=batch), cluster=cluster)
            if found := self._best(problem):
                sizes = [f"cluster.pools.{pool.name}.devices={pool.devices}" for pool in pools]
                overrides = " ".join([*sizes, f"job.global_batch={batch}"])
                return Suggestion(overrides, "with as much memory each", found)
        return None

    def _fewest_between(self, too_few: int, enough: int) -> Suggestion | None:
        stride = (enough - too_few) / MOST_DEVICE_COUNTS_TRIED
        counts = {
            _in_whole_nodes(too_few + stride * index, self._problem.cluster)
            for index in range(1, MOST_DEVICE_COUNTS_TRIED)
        }
        for devices in sorted(counts - {enough}):
            if suggestion := self._on_devices(devices):
                return suggestion
        return None

    def _on_devices(self, devices: int) -> Suggestion | None:
        """Suggest so many devices. The global batch grows to a multiple only if it has to."""
        problem = self._with_cluster(devices=devices)
        job = problem.job
        next_multiple = math.ceil(job.global_batch / devices) * devices
        for batch in sorted({job.global_batch, next_multiple}):
            if found := self._best(replace(problem, job=replace(job, global_batch=batch))):
                overrides = f"cluster.devices={devices} job.global_batch={batch}"
                return Suggestion(overrides, "with as much memory each", found)
        return None

    # Changes to the training.

    def _optimizer_changes(self) -> Iterator[Suggestion]:
        suggested: list[Axes] = []
        for changes in OPTIMIZER_CHANGES:
            if any(earlier.keys() <= changes.keys() for earlier in suggested):
                continue  # a smaller change is enough
            if suggestion := self._with_optimizer(changes):
                suggested.append(changes)
                yield suggestion

    def _with_optimizer(self, changes: Axes) -> Suggestion | None:
        if "optimizer_in_backward" not in changes:
            found = self._best(self._problem, changes)
            return Suggestion(_overrides(changes), CHANGES_THE_TRAINING, found) if found else None

        found = self._best(self._with_job(grad_clip=None), changes)
        if not found:
            return None
        overrides = _overrides(changes)
        if self._axes["micro_batch"]:
            overrides = _overrides(changes | {"micro_batch": (found.recipe.micro_batch,)})
        if self._problem.job.grad_clip is not None:
            return Suggestion(f"job.grad_clip=null {overrides}", CHANGES_THE_TRAINING, found)
        if changes == STEP_IN_BACKWARD:
            return Suggestion(overrides, "which frees each gradient at once", found)
        return Suggestion(overrides, CHANGES_THE_TRAINING, found)

    def _frozen_weights_in_16_bits(self) -> Suggestion | None:
        if not self._problem.fp32_frozen_weights:
            return None
        found = self._best(self._with_job(fp32_frozen_weights=False))
        remark = "which halves the frozen weights"
        return Suggestion("job.fp32_frozen_weights=false", remark, found) if found else None

    def _adapter(self) -> Suggestion | None:
        for adapter in ("lora", "qlora"):
            if found := self._best(self._with_job(adapter=adapter)):
                remark = "which trains an adapter and not the model"
                return Suggestion(f"job.adapter={adapter}", remark, found)
        return None

    def _shorter_sequences(self) -> Suggestion | None:
        seq_len = self._problem.job.seq_len // 2
        while seq_len >= SHORTEST_SEQ_LEN:
            if found := self._best(self._problem.at_length(seq_len)):
                return Suggestion(f"job.seq_len={seq_len}", CHANGES_THE_TRAINING, found)
            seq_len //= 2
        return None

    # Searching a changed problem.

    def _with_cluster(self, **changes: Any) -> Problem:
        return replace(self._problem, cluster=with_settings(self._problem.cluster, **changes))

    def _with_job(self, **changes: Any) -> Problem:
        return replace(self._problem, job=replace(self._problem.job, **changes))

    def _best(self, problem: Problem, changes: Axes | None = None) -> Estimate | None:
        """Return the fastest recipe that fits. A short search first says whether any does."""
        changes = changes or {}
        low_memory = self._fastest(problem, self.low_memory_axes | changes)
        if not low_memory:
            return None
        return self._fastest(problem, self._axes | changes) or low_memory

    def _fastest(self, problem: Problem, axes: Axes) -> Estimate | None:
        fitting = self._fitting(problem, axes)
        if not fitting:
            return None
        ranking, rows = fitting
        fastest = Estimate.of(ranking, rows[0])
        return None if self._needs_an_export and unlaunchable(problem, fastest.recipe) else fastest

    def _fitting(self, problem: Problem, axes: Axes) -> tuple[Ranking, Indices] | None:
        """Return a ranking and its rows that safely fit, the fastest first. None if none does."""
        if not stays_expressible(problem, self._problem):
            return None
        try:
            if self._ranker.for_trials:
                check_trials_can_run(problem)
            ranking = self._ranker.rank(problem, axes, self._min_fit_probability)
        except BadInput:
            return None
        rows = ranking.fastest_first(self._min_fit_probability)
        return (ranking, rows) if len(rows) else None


def _low_memory_axes(request: Request, ranker: Ranker) -> Axes:
    """Return the request's axes, with each open field of LOWEST_MEMORY pinned if that is legal."""
    pins = {field: values for field, values in LOWEST_MEMORY.items() if request.axes[field] is None}
    try:
        ranker.space(request.problem, request.axes | pins)
    except BadInput:  # a field that the user pinned needs one of the other values
        return request.axes
    return request.axes | pins


def _in_whole_nodes(devices: float, cluster: Cluster) -> int:
    """Round a number of devices up, to whole nodes if it is more than one node."""
    per_node = cluster.devices_per_node
    if devices <= per_node:
        return math.ceil(devices)
    return math.ceil(devices / per_node) * per_node


def _has_an_export(problem: Problem, axes: Axes, ranker: Ranker) -> bool:
    """Return whether the recipes can be exported. A space has only such recipes, or none."""
    if problem.framework.built_in:
        return False
    return not unlaunchable(problem, ranker.space(problem, axes).recipes[0])


def _is_trainable(problem: Problem, axes: Axes) -> bool:
    with suppress(BadInput):
        check_trials_can_run(problem)
        Ranker(for_trials=True).space(problem, axes)
        return True
    return False


def _overrides(changes: Axes) -> str:
    return " ".join(
        f"recipe.{field}={as_typed(*values)}" for field, values in changes.items() if values
    )


def _rounded_up(size_bytes: float) -> str:
    if size_bytes < GIB:
        return f"{math.ceil(size_bytes / MIB)}MiB"
    return f"{math.ceil(size_bytes / GIB * 10) / 10:.1f}GiB"
