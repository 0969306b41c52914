"""What a calibration timed. `priors/calibration.py` turns it into a cluster's rates."""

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


def small_job(cluster: Cluster) -> tuple[Problem, Recipe]:
    """Half its time goes to issuing operators. Any smaller, and the interpreter would stay in the core's cache."""
    model = Model(layers=4, hidden=192, heads=3, kv_heads=3, head_dim=64, ffn_hidden=512, vocab=256)
    job = Job(seq_len=64, global_batch=cluster.devices)
    return Problem(model=model, job=job, cluster=cluster), Recipe(
        precision=cluster.default_precision
    )


@dataclass(frozen=True, kw_only=True)
class Timing:
    """All ranks do the work at once, as in training."""

    work: Work
    shape: tuple[
        int, ...
    ]  # a gemm's m, n and k; attention's heads, length and head size; else the bytes moved
    precision: Precision = "fp32"
    times_s: tuple[float, ...] = ()  # of each rank

    @property
    def time_s(self) -> float:
        return statistics.median(self.times_s)

    @property
    def amount(self) -> float:
        """FLOPs or bytes. Attention is causal, and backward does 2.5 times what forward does."""
        if self.work == "attention":
            return 3.5 * 2 * math.prod(self.shape) * self.shape[1]
        return math.prod(self.shape) * (2 if self.work == "gemm" else 1)


@dataclass(frozen=True, kw_only=True)
class FailedTiming:
    """Work that raised an error on some rank, and so has no times."""

    timing: Timing
    error: str


@dataclass(frozen=True, kw_only=True)
class CollectiveTiming:
    """All the groups of that layout run at once."""

    collective: Collective
    time_s: float


@dataclass(frozen=True, kw_only=True)
class LinkTiming:
    """One rank sends to another."""

    ranks: tuple[int, int]
    bytes_per_s: float


@dataclass(frozen=True, kw_only=True)
class Calibration:
    timings: tuple[Timing, ...]
    collectives: tuple[CollectiveTiming, ...]
    links: tuple[LinkTiming, ...]
    places: tuple[str, ...]  # of each rank: its host and device
    failed: tuple[FailedTiming, ...] = ()

    def of(self, work: Work, precision: Precision | None = None) -> list[Timing]:
        return [
            each
            for each in self.timings
            if each.work == work and precision in (None, each.precision)
        ]
