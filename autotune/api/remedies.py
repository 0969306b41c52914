"""When nothing fits: why, and the smallest changes that the prior says would, each with what it costs in speed."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.api.estimate import Estimate
from autotune.api.ranking import rank
from autotune.inputs.typed import parse_bytes
from autotune.priors.account import account_of
from autotune.priors.columns import Recipes
from autotune.priors.predict import price
from autotune.priors.uncertainty import HOST_MEMORY_ERROR, room_to_fit
from autotune.rules.recipes import RULES
from autotune.rules.trainer import check_trainable
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, as_typed
from autotune.schema.request import Request
from autotune.schema.units import GIB, MIB, format_bytes, rounded
from autotune.search.space import legal_space

CONFIDENCE = 0.9  # that a change we suggest really fits
HOST_HEADROOM = room_to_fit(1, 0.999, HOST_MEMORY_ERROR)
MOST_DEVICES = 2**15
SHORTEST_SEQ_LEN = 64
# For an open field that can only cost memory, the value that costs least. It keeps these searches short.
LEANEST: Axes = {"micro_batch": (1,), "vpp": (1,), "tp_overlap": (False,), "shard_group": (None,)}
LOSSLESS = ("zero", "recompute", "micro_batch", "tp", "pp", "cp", "ep", "fused_loss")
IN_BACKWARD: Axes = {"optimizer_in_backward": (True,), "micro_batch": None}
LOSSY: tuple[Axes, ...] = (
    {"optimizer": ("adamw8bit",)},
    {"master_weights": (False,)},
    {"optimizer": ("adamw8bit",), "master_weights": (False,)},
    {"optimizer": ("galore8bit",)},
    {"optimizer": ("galore8bit",), "master_weights": (False,)},
)
NO_LIMIT_BYTES = 2**50
MOST_COUNTS_TRIED = 8

Remedy = tuple[str, Estimate]
"""What to change, and the fastest recipe that then fits."""


def explain_nothing_fits(request: Request, *, for_trials: bool = False) -> str:
    if request.search.history:
        likely = request.search.likely_to_fit
        if len(rank(request.problem, request.axes, likely, for_trials=for_trials).fastest_first(likely)):
            return (
                f"Nothing fits in {format_bytes(request.problem.cluster.memory_bytes)} a device, by the peaks and OOMs "
                "in search.history. By the prior alone something would: leave search.history out to see what."
            )
    return "\n".join(_Remedies(request, for_trials).lines())


class _Remedies:
    def __init__(self, request: Request, for_trials: bool) -> None:
        self._problem, self._for_trials = request.problem, for_trials
        self._confidence = max(CONFIDENCE, request.search.likely_to_fit)
        self._asked = request.axes
        self._axes = request.axes
        with suppress(BadInput):  # a pinned field may need one of the others
            lean = request.axes | {field: values for field, values in LEANEST.items() if request.axes[field] is None}
            legal_space(request.problem, lean, for_trials=for_trials)
            self._axes = lean

    def lines(self) -> Iterator[str]:
        problem, cluster = self._problem, self._problem.cluster
        ranking = rank(problem, self._axes, np.inf, for_trials=self._for_trials)
        prices = ranking.prices
        # Recipes that overflow the host come last, since no device memory would help them.
        overflows = HOST_HEADROOM * prices.host_bytes > (cluster.host_capacity_bytes or np.inf)
        overflows |= HOST_HEADROOM * prices.disk_bytes > (cluster.disk_bytes or 0)
        row = int(np.lexsort((prices.fullness, overflows))[0])
        leanest, account = Estimate.of(ranking, row), account_of(problem, ranking.recipes[row])
        parts = sorted(account.fullest.memory_bytes.items(), key=lambda part: -part[1])[:4]
        context = f", of which the runtime takes {format_bytes(account.context_bytes)}" * bool(account.context_bytes)
        yield (
            f"Nothing fits in {format_bytes(cluster.memory_bytes)} a device{context}. The leanest recipe asked for, "
            f"{leanest.label}, is predicted to peak at {format_bytes(leanest.prediction.peak_bytes)}: "
            f"{', '.join(f'{name} {format_bytes(size)}' for name, size in parts if size)}."
        )
        on_device = np.flatnonzero((prices.fullness < 1) & overflows)
        if len(on_device):
            frugal = Estimate.of(ranking, int(on_device[np.argmin(prices.host_bytes[on_device])]))
            yield f"{frugal.label} would fit the device, but offloads {_offloads(frugal)}."
        elif overflows[row]:
            yield f"It also offloads {_offloads(leanest)}."
        found = [*self._recipes(), *self._host(), *self._disk(), *self._more_devices(), *self._changed_training()]
        if not overflows[row]:
            size = self._enough_memory(leanest)
            larger = replace(problem, cluster=replace(cluster, memory_bytes=parse_bytes("cluster.memory", size)))
            memory = f"cluster.memory={size}, the smallest memory that would do safely"
            found.insert(0, (memory, self._fastest(larger, self._asked) or leanest))
        if found:
            roomy = replace(problem, cluster=replace(cluster, memory_bytes=NO_LIMIT_BYTES))
            unlimited = self._fastest(roomy, self._asked) or leanest
            speed = unlimited.prediction.tokens_per_s_per_device
            yield f"What would help, and its predicted speed against {rounded(speed)} tokens/s/device with no limit:"
            for remedy, estimate in found:
                its_speed = estimate.prediction.tokens_per_s_per_device
                yield f"  {remedy}: {rounded(its_speed)} ({its_speed / speed - 1:+.0%})"
        verb = "run" if self._for_trials else "rank"
        yield f"To {verb} recipes despite the prediction, add search.min_fit_probability=0."

    def _enough_memory(self, leanest: Estimate) -> str:
        """The runtime's share grows with the memory, so it is found by trying."""
        problem, recipes = self._problem, Recipes.of([leanest.recipe])
        prices = price(problem, recipes)
        size_bytes = room_to_fit(leanest.prediction.peak_bytes, self._confidence, prices.memory_error[0])
        while prices.fit_probability[0] < self._confidence and size_bytes < 4 * leanest.prediction.peak_bytes:
            size_bytes *= 1.005
            prices = price(replace(problem, cluster=replace(problem.cluster, memory_bytes=round(size_bytes))), recipes)
        return _rounded_up(size_bytes)

    def _fastest(self, problem: Problem, axes: Axes) -> Estimate | None:
        try:
            if self._for_trials:
                check_trainable(problem)
            ranking = rank(problem, axes, self._confidence, for_trials=self._for_trials)
        except BadInput:
            return None
        return next((Estimate.of(ranking, row) for row in ranking.fastest_first(self._confidence)), None)

    def _at_its_best(self, problem: Problem, changes: Axes | None = None) -> Estimate | None:
        """The short search says whether anything fits, and only then the whole one how fast."""
        lean = self._fastest(problem, self._axes | (changes or {}))
        return lean and (self._fastest(problem, self._asked | (changes or {})) or lean)

    def _with(self, changes: Axes) -> Remedy | None:
        """The overrides that give the fastest recipe that fits, with these axes in place of those asked for."""
        if not (found := self._at_its_best(self._problem, changes)):
            return None
        usual = self._problem.framework.usual_recipe
        overrides = (
            f"recipe.{field}={as_typed(value)}"
            for field in changes
            if (value := getattr(found.recipe, field)) not in (self._asked[field] or [getattr(usual, field)])
        )
        return " ".join(overrides), found

    def _recipes(self) -> Iterator[Remedy]:
        narrowed: Axes = {field: None for field in LOSSLESS if self._asked[field] is not None}
        one_change = filter(None, (self._with({field: None}) for field in narrowed))
        leaner = max(one_change, key=lambda each: each[1].tokens_per_s, default=None)
        if leaner := leaner or (self._with(narrowed) if len(narrowed) > 1 else None):
            yield f"{leaner[0]}, a leaner recipe", leaner[1]
        if self._asked["offload"] is not None:
            least_first = RULES["offload"](self._problem).searched or ()
            tries = (beside | {"offload": (each,)} for beside in ({}, narrowed) for each in least_first[1:])
            if offloads := next(filter(None, map(self._with, tries)), None):
                yield f"{offloads[0]}, which offloads to the host", offloads[1]

    def _host(self) -> Iterator[Remedy]:
        cluster = self._problem.cluster
        if cluster.host_memory_bytes and self._asked["offload"] not in ((), ("none",)):
            roomy = replace(self._problem, cluster=replace(cluster, host_memory_bytes=None, host_tiers=()))
            if (found := self._at_its_best(roomy)) and found.host_bytes:
                yield f"cluster.host_memory={_rounded_up(HOST_HEADROOM * found.host_bytes)}, to offload to", found

    def _disk(self) -> Iterator[Remedy]:
        asked = self._asked["offload"]
        if asked is None or any("disk" in str(value) for value in asked):
            roomy = replace(self._problem, cluster=replace(self._problem.cluster, disk_bytes=NO_LIMIT_BYTES))
            if (found := self._at_its_best(roomy)) and found.disk_bytes:
                yield f"cluster.disk={_rounded_up(HOST_HEADROOM * found.disk_bytes)}, to offload to", found

    def _more_devices(self) -> Iterator[Remedy]:
        """The fewest: by doubling, and then by trying the counts that it passed over."""
        cluster, too_few = self._problem.cluster, self._problem.cluster.devices
        node = cluster.devices_per_node

        def filling_nodes(devices: float) -> int:
            return math.ceil(devices) if devices <= node else math.ceil(devices / node) * node

        while (enough := filling_nodes(2 * too_few)) <= MOST_DEVICES:
            if found := self._on(enough):
                step = (enough - too_few) / MOST_COUNTS_TRIED
                counts = {filling_nodes(too_few + step * index) for index in range(1, MOST_COUNTS_TRIED)} - {enough}
                yield next(filter(None, map(self._on, sorted(counts))), found)
                return
            too_few = enough

    def _on(self, devices: int) -> Remedy | None:
        """The batch grows only if it does not go round."""
        problem = replace(self._problem, cluster=replace(self._problem.cluster, devices=devices))
        job = problem.job
        for batch in dict.fromkeys([job.global_batch, math.ceil(job.global_batch / devices) * devices]):
            if found := self._at_its_best(replace(problem, job=replace(job, global_batch=batch))):
                return f"cluster.devices={devices} job.global_batch={batch}, with as much memory each", found
        return None

    def _changed_training(self) -> Iterator[Remedy]:
        def with_job(changes: Axes | None = None, **job: Any) -> Estimate | None:
            return self._at_its_best(replace(self._problem, job=replace(self._problem.job, **job)), changes)

        def overrides(changes: Axes) -> str:
            return " ".join(f"recipe.{field}={as_typed(*values)}" for field, values in changes.items() if values)

        job, taken = self._problem.job, list[Axes]()
        unclipped = "job.grad_clip=null " * (job.grad_clip is not None)
        for changes in (*LOSSY, IN_BACKWARD, *(each | IN_BACKWARD for each in LOSSY)):
            in_backward = "optimizer_in_backward" in changes
            if any(earlier.keys() <= changes.keys() for earlier in taken):
                continue  # a smaller change does it
            if found := with_job(changes, grad_clip=None) if in_backward else with_job(changes):
                taken.append(changes)
                lossless = changes == IN_BACKWARD and not unclipped
                reason = "which frees each gradient at once" if lossless else "which changes the training"
                batch = (
                    {"micro_batch": (found.recipe.micro_batch,)} if in_backward and self._asked["micro_batch"] else {}
                )
                yield f"{unclipped * in_backward}{overrides(changes | batch)}, {reason}", found
        for adapter in ("lora", "qlora"):
            if found := with_job(adapter=adapter):
                yield f"job.adapter={adapter}, which trains an adapter and not the model", found
                break
        seq_len = job.seq_len
        while (seq_len := seq_len // 2) >= SHORTEST_SEQ_LEN:
            if found := with_job(seq_len=seq_len, lengths=job.lengths and job.lengths.cut_at(seq_len)):
                yield f"job.seq_len={seq_len}, which changes the training", found
                break


def _offloads(estimate: Estimate) -> str:
    cluster = estimate.problem.cluster
    tiers = {
        "memory": (estimate.host_bytes, cluster.host_capacity_bytes),
        "disk": (estimate.disk_bytes, cluster.disk_bytes),
    }
    return " and ".join(
        f"{format_bytes(need)} to a node's {name}" + (f" of {format_bytes(room)}" if room else "")
        for name, (need, room) in tiers.items()
        if need
    )


def _rounded_up(size_bytes: float) -> str:
    if size_bytes < GIB:
        return f"{math.ceil(size_bytes / MIB)}MiB"
    return f"{math.ceil(size_bytes / GIB * 10) / 10:.1f}GiB"
