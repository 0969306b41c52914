"""Goodput is the share of a training's time that failures, restarts and checkpoints leave to it.

Failures come at random, at a constant rate for each device. Each loses the work since the last
checkpoint, and may also strike during a checkpoint or a restart.
"""

import math
from dataclasses import dataclass, replace

from autotune.priors.account import account_of
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.schema.cluster import Cluster
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, SIMPLEST, Recipe

HOUR_S = 3600
# Meta's RSC-1 had 6.5 failures in 1,000 days of an 8-GPU node, and a restart took 5 to 20 minutes
# (arXiv 2410.21680).
ASSUMED_DEVICE_HOURS_PER_FAILURE = 30_000
ASSUMED_RESTART_S = 600
FAILURE_RATE_SPREAD = 2.7
"""That paper's other cluster failed this many times less often, and RSC-1 at its worst this many
times more often. The two are taken for the ends of an 80% interval."""
# Selene's 384 nodes saved a checkpoint at 273 GB/s (arXiv 2104.04473).
ASSUMED_CHECKPOINT_GB_PER_S_PER_NODE = 0.7
ASSUMED_MOST_CHECKPOINT_GB_PER_S = 273

SAVED_STATE_FIELDS = (
    *("precision", "master_weights", "optimizer", "optimizer_state_dtype", "technique"),
)
LARGEST_EXPONENT = 100  # A training that needs e^100 attempts never ends, and floats still hold it.


@dataclass(frozen=True, kw_only=True)
class Interruptions:
    """These are the failures and the checkpoints that interrupt one job."""

    between_failures_s: float
    """The mean time between the failures of the whole job."""
    restart_s: float
    checkpoint_s: float
    """The time for which a checkpoint pauses the training."""
    checkpoint_bytes: float = 0
    assumed: tuple[str, ...] = ()
    """The cluster's settings that were not stated, and so have their defaults."""

    def best_interval_s(self, step_s: float, training_s: float) -> float:
        """Return how long to train between checkpoints: at least a step, and at most all of them.

        It is Young's sqrt(2 x pause x time between failures), with Daly's correction for a pause
        that is not small beside that time.
        """
        ratio = self.checkpoint_s / (2 * self.between_failures_s)
        if ratio < 1:
            youngs_s = math.sqrt(2 * self.checkpoint_s * self.between_failures_s)
            best_s = youngs_s * (1 + math.sqrt(ratio) / 3 + ratio / 9) - self.checkpoint_s
        else:
            best_s = self.between_failures_s
        return min(max(best_s, step_s), training_s)

    def goodput(self, interval_s: float) -> float:
        """Return the share of the time that trains for good, with a checkpoint at this interval."""
        mean_s = self.between_failures_s
        # An interval and its checkpoint are tried until they pass with no failure.
        failures = math.expm1(min((interval_s + self.checkpoint_s) / mean_s, LARGEST_EXPONENT))
        # Each failure takes the mean time between two, and a restart that may itself fail.
        per_failure_s = mean_s * math.exp(min(self.restart_s / mean_s, LARGEST_EXPONENT))
        return interval_s / (failures * per_failure_s)

    def with_failure_rate_times(self, factor: float) -> "Interruptions":
        """Return the interruptions on a cluster that fails this many times as often."""
        return replace(self, between_failures_s=self.between_failures_s / factor)


def interruptions_of(problem: Problem, recipe: Recipe) -> Interruptions:
    """Return what interrupts the recipe's training, by the cluster's settings or their defaults."""
    cluster = problem.cluster
    assumed = []

    failures_per_hour = 0.0
    for pool in cluster.kinds:
        device_hours = pool.device_hours_per_failure or cluster.device_hours_per_failure
        if device_hours is None:
            assumed.append("device_hours_per_failure")
        failures_per_hour += pool.devices / (device_hours or ASSUMED_DEVICE_HOURS_PER_FAILURE)
    if cluster.restart_s is None:
        assumed.append("restart_s")
    if cluster.checkpoint_s is None and cluster.checkpoint_gb_per_s_per_node is None:
        assumed.append("checkpoint_gb_per_s_per_node")

    size_bytes = checkpoint_bytes(problem, recipe)
    return Interruptions(
        between_failures_s=HOUR_S / failures_per_hour,
        restart_s=cluster.restart_s or ASSUMED_RESTART_S,
        checkpoint_s=cluster.checkpoint_s or size_bytes / (1e9 * _checkpoint_gb_per_s(cluster)),
        checkpoint_bytes=size_bytes,
        assumed=tuple(dict.fromkeys(assumed)),
    )


def _checkpoint_gb_per_s(cluster: Cluster) -> float:
    if cluster.checkpoint_gb_per_s_per_node:
        return cluster.nodes * cluster.checkpoint_gb_per_s_per_node
    return min(
        cluster.nodes * ASSUMED_CHECKPOINT_GB_PER_S_PER_NODE, ASSUMED_MOST_CHECKPOINT_GB_PER_S
    )


def checkpoint_bytes(problem: Problem, recipe: Recipe) -> float:
    """Return the size of one copy of the trained weights and of the optimizer's state."""
    saved = {name: value for name, value in recipe.values.items() if name in SAVED_STATE_FIELDS}
    if recipe.precision in LOW_PRECISIONS:  # Its casts are made anew from the saved weights.
        saved["precision"] = "bf16"
    on_one_device = replace(problem, cluster=problem.cluster.one_device)
    unsharded = Recipe.of(SIMPLEST.values | saved)
    memory_bytes = account_of(on_one_device, unsharded).fullest.memory_bytes
    if problem.job.adapter != "none":  # An adapter's own weights count with the optimizer.
        return memory_bytes["optimizer"]
    size_bytes = memory_bytes["weights"] + memory_bytes["optimizer"]
    if recipe.technique:  # It may keep its layers on the host.
        size_bytes += float(estimate_recipes(on_one_device, Recipes.of([unsharded])).host_bytes[0])
    return size_bytes
