"""A calibration holds timed kernels and links, which the prior turns into a cluster's rates."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal

from autotune.schema.cluster import Cluster
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.readings import Collective
from autotune.schema.recipe import Precision, Recipe

Work = Literal["gemm", "attention", "memory", "launch", "host_link", "host_step", "disk"]
"""The kinds of work that a calibration times on each rank."""


def small_job(cluster: Cluster) -> tuple[Problem, Recipe]:
    """Return the job that measures the cost of issuing operators, which takes half of its time.

    In a smaller job the interpreter would stay in the core's cache.
    """
    model = Model(layers=4, hidden=192, heads=3, kv_heads=3, head_dim=64, ffn_hidden=512, vocab=256)
    job = Job(seq_len=64, global_batch=cluster.devices)
    problem = Problem(model=model, job=job, cluster=cluster)
    return problem, Recipe(precision=cluster.default_precision)


@dataclass(frozen=True, kw_only=True)
class Timing:
    """A timing is of one piece of work, which all ranks do at once, as they do in training."""

    work: Work
    shape: tuple[int, ...]
    """A GEMM's m, n and k; attention's heads, length and head size; or else the bytes moved."""
    precision: Precision = "fp32"
    times_s: tuple[float, ...] = ()
    """The time of each rank."""

    @property
    def time_s(self) -> float:
        """Return the median rank's time."""
        return statistics.median(self.times_s)

    @property
    def amount(self) -> float:
        """Return the size of the work: FLOPs for a GEMM or attention, and otherwise bytes."""
        size = math.prod(self.shape)
        if self.work == "gemm":
            return 2 * size
        if self.work == "attention":
            # Attention is causal, and backward does 2.5 times the work of forward.
            length = self.shape[1]
            return 3.5 * 2 * size * length
        return size


@dataclass(frozen=True, kw_only=True)
class FailedTiming:
    """This work raised an error on some rank, and so has no times."""

    timing: Timing
    error: str


@dataclass(frozen=True, kw_only=True)
class CollectiveTiming:
    """A collective is timed while all the process groups of its layout run it at once."""

    collective: Collective
    time_s: float


@dataclass(frozen=True, kw_only=True)
class LinkTiming:
    """A link is timed while one rank sends to another."""

    ranks: tuple[int, int]
    bytes_per_s: float


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A calibration is all that one run of `autotune calibrate` timed."""

    timings: tuple[Timing, ...]
    collectives: tuple[CollectiveTiming, ...]
    links: tuple[LinkTiming, ...]
    places: tuple[str, ...]
    """The host and the device of each rank."""
    failed: tuple[FailedTiming, ...] = ()

    def of(self, work: Work, precision: Precision | None = None) -> list[Timing]:
        """Return the timings of one kind of work, in one precision or in all of them."""
        return [
            timing
            for timing in self.timings
            if timing.work == work and precision in (None, timing.precision)
        ]
