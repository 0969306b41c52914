"""The smallest change of each kind after which, by the prior, something fits."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from autotune.frameworks.legality import stays_expressible
from autotune.frameworks.native.limits import check_trainable
from autotune.inputs.config.typed import parse_bytes
from autotune.planning.estimate import Estimate
from autotune.planning.ranking import Ranking, rank
from autotune.priors.columns import Indices, Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.uncertainty import HOST_MEMORY_ERROR, capacity_to_fit
from autotune.rules.recipes import RULES
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, as_typed, fields_that
from autotune.schema.request import Request
from autotune.schema.units import GIB, MIB
from autotune.search.space import legal_space

CONFIDENCE = 0.9  # that a change we suggest really fits
HOST_HEADROOM = capacity_to_fit(1, 0.999, HOST_MEMORY_ERROR)
LEAST_HOST_HEADROOM = capacity_to_fit(1, 0.95, HOST_MEMORY_ERROR)
MOST_DEVICES = 2**15
SHORTEST_SEQ_LEN = 64
# For an open field that can only cost memory, the value that costs least. It keeps these searches short.
LEANEST: Axes = {"micro_batch": (1,), "vpp": (1,), "tp_overlap": (False,), "shard_group": (None,)}
LOSSLESS = fields_that(lambda declared: declared.saves_memory)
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


class Suggestions:
    def __init__(self, request: Request, for_trials: bool) -> None:
        self._problem, self._asked = request.problem, request.axes
        self._own_command = request.trainer.is_command
        self._confidence = max(CONFIDENCE, request.search.likely_to_fit)
        self.lean_axes = request.axes
        with suppress(BadInput):  # a pinned field may need one of the others
            lean = request.axes | {
                field: values for field, values in LEANEST.items() if request.axes[field] is None
            }
            legal_space(request.problem, lean, for_trials=for_trials, own_command=self._own_command)
            self.lean_axes = lean
        self._for_trials = for_trials
        with suppress(
            BadInput
        ):  # if the trainer can run what was asked for, it must run what is advised too
            check_trainable(request.problem)
            legal_space(request.problem, self.lean_axes, for_trials=True)
            self._for_trials = for_trials or request.problem.framework.built_in

    def all(self) -> list[Remedy]:
        return [
            *self._recipes(),
            *self._host(),
            *self._disk(),
            *self._more_devices(),
            *self._changed_training(),
        ]

    def with_no_limit(self) -> Estimate | None:
        return self._fastest(self._with_cluster(memory_bytes=NO_LIMIT_BYTES), self._asked)

    def more_memory(self, leanest: Estimate) -> Remedy:
        size = self._enough_memory(leanest)
        found = self._fastest(
            self._with_cluster(memory_bytes=parse_bytes("cluster.memory", size)), self._asked
        )
        return f"cluster.memory={size}, the smallest memory that would do safely", found or leanest

    def _with_cluster(self, **changes: Any) -> Problem:
        return replace(self._problem, cluster=replace(self._problem.cluster, **changes))

    def _enough_memory(self, leanest: Estimate) -> str:
        """The runtime's share grows with the memory, so it is found by trying."""
        problem, recipes = self._problem, Recipes.of([leanest.recipe])
        estimates = estimate_recipes(problem, recipes)
        size_bytes = capacity_to_fit(
            leanest.prediction.peak_bytes, self._confidence, estimates.memory_error[0]
        )
        while (
            estimates.fit_probability[0] < self._confidence
            and size_bytes < 4 * leanest.prediction.peak_bytes
        ):
            size_bytes *= 1.005
            estimates = estimate_recipes(
                replace(problem, cluster=replace(problem.cluster, memory_bytes=round(size_bytes))),
                recipes,
            )
        return _rounded_up(size_bytes)

    def _fitting(self, problem: Problem, axes: Axes) -> tuple[Ranking, Indices] | None:
        """Its rows are the fastest first."""
        if not stays_expressible(problem, self._problem):
            return None
        with suppress(BadInput):
            if self._for_trials:
                check_trainable(problem)
            ranking = rank(
                problem,
                axes,
                self._confidence,
                for_trials=self._for_trials,
                own_command=self._own_command,
            )
            if len(rows := ranking.fastest_first(self._confidence)):
                return ranking, rows
        return None

    def _fastest(self, problem: Problem, axes: Axes) -> Estimate | None:
        found = self._fitting(problem, axes)
        return found and Estimate.of(found[0], found[1][0])

    def _at_its_best(self, problem: Problem, changes: Axes | None = None) -> Estimate | None:
        """The short search says whether anything fits, and only then the whole one how fast."""
        lean = self._fastest(problem, self.lean_axes | (changes or {}))
        return lean and (self._fastest(problem, self._asked | (changes or {})) or lean)

    def _with(self, changes: Axes) -> Remedy | None:
        """The overrides that give the fastest recipe that fits, with these axes in place of those asked for."""
        if not (found := self._at_its_best(self._problem, changes)):
            return None
        usual = self._problem.framework.default_recipe
        overrides = (
            f"recipe.{field}={as_typed(value)}"
            for field in changes
            if (value := getattr(found.recipe, field))
            not in (self._asked[field] or [getattr(usual, field)])
        )
        return " ".join(overrides), found

    def _recipes(self) -> Iterator[Remedy]:
        narrowed: Axes = {field: None for field in LOSSLESS if self._asked[field] is not None}
        one_change = filter(None, (self._with({field: None}) for field in narrowed))
        leaner = max(one_change, key=lambda each: each[1].tokens_per_s, default=None)
        if leaner := leaner or (self._with(narrowed) if len(narrowed) > 1 else None):
            yield f"{leaner[0]}, which needs less memory", leaner[1]
        if self._asked["optimizer"] and (plain := self._with({"optimizer": ("adamw",)})):
            yield f"{plain[0]}, whose state can be offloaded", plain[1]
        if self._asked["offload"] is not None:
            least_first = RULES["offload"](self._problem).searched or ()
            tries = (
                beside | {"offload": (each,)}
                for beside in ({}, narrowed)
                for each in least_first[1:]
            )
            if offloads := next(filter(None, map(self._with, tries)), None):
                yield f"{offloads[0]}, which offloads to the host", offloads[1]

    def _host(self) -> Iterator[Remedy]:
        if self._problem.cluster.host_memory_bytes and self._asked["offload"] not in (
            (),
            ("none",),
        ):
            yield from self._least("host_memory", "host_bytes", host_tiers=())

    def _disk(self) -> Iterator[Remedy]:
        asked = self._asked["offload"]
        if asked is None or any("disk" in str(value) for value in asked):
            yield from self._least("disk", "disk_bytes")

    def _least(self, setting: str, need: str, **others: Any) -> Iterator[Remedy]:
        """Of a node's room to offload to."""
        if found := self._fitting(
            self._with_cluster(**{f"{setting}_bytes": NO_LIMIT_BYTES}, **others), self.lean_axes
        ):
            ranking, rows = found
            for headroom in (
                LEAST_HOST_HEADROOM,
                HOST_HEADROOM,
            ):  # the device may leave the host little to risk
                size = _rounded_up(headroom * max(1, getattr(ranking.estimates, need)[rows].min()))
                if fastest := self._at_its_best(
                    self._with_cluster(**{f"{setting}_bytes": parse_bytes(setting, size)})
                ):
                    yield f"cluster.{setting}={size}, to offload to", fastest
                    return

    def _more_devices(self) -> Iterator[Remedy]:
        """The fewest: by doubling, and then by trying the counts that it passed over."""
        cluster, too_few = self._problem.cluster, self._problem.cluster.devices
        node = cluster.devices_per_node

        def filling_nodes(devices: float) -> int:
            return math.ceil(devices) if devices <= node else math.ceil(devices / node) * node

        while (enough := filling_nodes(2 * too_few)) <= MOST_DEVICES:
            if found := self._on(enough):
                step = (enough - too_few) / MOST_COUNTS_TRIED
                counts = {
                    filling_nodes(too_few + step * index) for index in range(1, MOST_COUNTS_TRIED)
                } - {enough}
                yield next(filter(None, map(self._on, sorted(counts))), found)
                return
            too_few = enough

    def _on(self, devices: int) -> Remedy | None:
        """The batch grows only if it does not go round."""
        problem = self._with_cluster(devices=devices)
        job = problem.job
        for batch in dict.fromkeys(
            [job.global_batch, math.ceil(job.global_batch / devices) * devices]
        ):
            if found := self._at_its_best(replace(problem, job=replace(job, global_batch=batch))):
                return (
                    f"cluster.devices={devices} job.global_batch={batch}, with as much memory each",
                    found,
                )
        return None

    def _changed_training(self) -> Iterator[Remedy]:
        def with_job(changes: Axes | None = None, **job: Any) -> Estimate | None:
            return self._at_its_best(
                replace(self._problem, job=replace(self._problem.job, **job)), changes
            )

        def overrides(changes: Axes) -> str:
            return " ".join(
                f"recipe.{field}={as_typed(*values)}" for field, values in changes.items() if values
            )

        job, taken = self._problem.job, list[Axes]()
        unclipped = "job.grad_clip=null " * (job.grad_clip is not None)
        for changes in (*LOSSY, IN_BACKWARD, *(each | IN_BACKWARD for each in LOSSY)):
            in_backward = "optimizer_in_backward" in changes
            if any(earlier.keys() <= changes.keys() for earlier in taken):
                continue  # a smaller change does it
            if found := with_job(changes, grad_clip=None) if in_backward else with_job(changes):
                taken.append(changes)
                lossless = changes == IN_BACKWARD and not unclipped
                reason = (
                    "which frees each gradient at once"
                    if lossless
                    else "which changes the training"
                )
                batch = (
                    {"micro_batch": (found.recipe.micro_batch,)}
                    if in_backward and self._asked["micro_batch"]
                    else {}
                )
                yield f"{unclipped * in_backward}{overrides(changes | batch)}, {reason}", found
        for adapter in ("lora", "qlora"):
            if found := with_job(adapter=adapter):
                yield f"job.adapter={adapter}, which trains an adapter and not the model", found
                break
        seq_len = job.seq_len
        while (seq_len := seq_len // 2) >= SHORTEST_SEQ_LEN:
            if found := with_job(
                seq_len=seq_len, lengths=job.lengths and job.lengths.cut_at(seq_len)
            ):
                yield f"job.seq_len={seq_len}, which changes the training", found
                break


def _rounded_up(size_bytes: float) -> str:
    if size_bytes < GIB:
        return f"{math.ceil(size_bytes / MIB)}MiB"
    return f"{math.ceil(size_bytes / GIB * 10) / 10:.1f}GiB"
