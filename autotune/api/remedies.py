"""When nothing fits: why, the smallest memory that would do, and other changes that the prior says would."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.api.estimate import Estimate
from autotune.api.ranking import rank
from autotune.priors.account import account_of
from autotune.priors.columns import Recipes
from autotune.priors.predict import price
from autotune.priors.uncertainty import HOST_MEMORY_ERROR, room_to_fit
from autotune.rules.trainer import check_trainable
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, as_typed
from autotune.schema.request import Request
from autotune.schema.units import GIB, MIB, format_bytes
from autotune.search.space import legal_space

CONFIDENCE = 0.9  # that a change we suggest really fits
HOST_HEADROOM = room_to_fit(1, 0.999, HOST_MEMORY_ERROR)
MOST_DEVICES = 2**15
SHORTEST_SEQ_LEN = 64
# For an open field that can only cost memory, the value that costs least. It keeps these searches short.
LEANEST: Axes = {"micro_batch": (1,), "vpp": (1,), "tp_overlap": (False,), "shard_group": (None,)}
LOSSLESS = ("zero", "recompute", "micro_batch", "tp", "pp", "cp", "ep", "fused_loss")
LOSSY: Axes = {"optimizer": ("adamw8bit",), "master_weights": (False,)}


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
        overflows = HOST_HEADROOM * prices.host_bytes > (cluster.host_memory_bytes or np.inf)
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
        remedies = [*self._recipes(), *self._host(), *self._more_devices(), *self._changed_training()]
        if overflows[row]:
            host, disk = format_bytes(leanest.host_bytes), format_bytes(leanest.disk_bytes)
            yield f"It also offloads {host} to a node's memory{f' and {disk} to its disk' * bool(leanest.disk_bytes)}."
        else:
            remedies.insert(
                0, f"cluster.memory={self._enough_memory(leanest)}, the smallest memory that would do safely"
            )
        yield from ["What would help:", *(f"  {remedy}" for remedy in remedies)] if remedies else []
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

    def _with_opened(self, *fields: str) -> str | None:
        """The overrides that give the fastest recipe that fits, once these fields are open."""
        opened: Axes = dict.fromkeys(fields)
        if not (found := self._fastest(self._problem, self._axes | opened)):
            return None
        usual = self._problem.framework.usual_recipe
        return " ".join(
            f"recipe.{field}={as_typed(value)}"
            for field in fields
            if (value := getattr(found.recipe, field)) not in (self._asked[field] or [getattr(usual, field)])
        )

    def _recipes(self) -> Iterator[str]:
        narrowed = [field for field in LOSSLESS if self._asked[field] is not None]
        one_change = next(filter(None, map(self._with_opened, narrowed)), None)
        if changes := one_change or (len(narrowed) > 1 and self._with_opened(*narrowed)):
            yield f"{changes}, a leaner recipe"
        if self._asked["offload"] is not None and (
            changes := self._with_opened("offload") or (not changes and self._with_opened("offload", *narrowed))
        ):
            yield f"{changes}, which offloads to the host's memory"

    def _host(self) -> Iterator[str]:
        cluster = self._problem.cluster
        if cluster.host_memory_bytes and self._asked["offload"] not in ((), ("none",)):
            roomy = replace(self._problem, cluster=replace(cluster, host_memory_bytes=None))
            if (found := self._fastest(roomy, self._axes)) and found.host_bytes:
                yield f"cluster.host_memory={_rounded_up(HOST_HEADROOM * found.host_bytes)}, to offload to"

    def _more_devices(self) -> Iterator[str]:
        problem = self._problem
        cluster, job = problem.cluster, problem.job
        devices = 2 * cluster.devices
        while devices <= MOST_DEVICES:
            # Fill whole nodes, and grow the batch only once it is too small to go round.
            if devices > cluster.devices_per_node:
                devices = math.ceil(devices / cluster.devices_per_node) * cluster.devices_per_node
            for batch in dict.fromkeys([job.global_batch, math.ceil(job.global_batch / devices) * devices]):
                larger = replace(cluster, devices=devices)
                if self._fastest(replace(problem, cluster=larger, job=replace(job, global_batch=batch)), self._axes):
                    yield f"cluster.devices={devices} job.global_batch={batch}, with as much memory each"
                    return
            devices *= 2

    def _changed_training(self) -> Iterator[str]:
        def fits(**job: Any) -> bool:
            return bool(self._fastest(replace(self._problem, job=replace(self._problem.job, **job)), self._axes))

        for field, values in LOSSY.items():
            if values and self._fastest(self._problem, self._axes | {field: values}):
                yield f"recipe.{field}={as_typed(*values)}, which changes the training"
        if adapter := next((name for name in ("lora", "qlora") if fits(adapter=name)), None):
            yield f"job.adapter={adapter}, which trains an adapter and not the model"
        seq_len = self._problem.job.seq_len // 2
        while seq_len >= SHORTEST_SEQ_LEN and not fits(seq_len=seq_len):
            seq_len //= 2
        if seq_len >= SHORTEST_SEQ_LEN:
            yield f"job.seq_len={seq_len}, which changes the training"


def _rounded_up(size_bytes: float) -> str:
    if size_bytes < GIB:
        return f"{math.ceil(size_bytes / MIB)}MiB"
    return f"{math.ceil(size_bytes / GIB * 10) / 10:.1f}GiB"
