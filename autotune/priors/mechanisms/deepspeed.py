"""The sizes of DeepSpeed's buckets in elements, with the Trainer's "auto" worked out."""

from autotune.schema.problem import Problem

AUTO_PREFETCH_SHARE = 0.9


def reduce_bucket(problem: Problem) -> float:
    """Return how many gradients are reduced at a time."""
    stated = problem.framework.deepspeed_reduce_bucket
    return problem.model.hidden**2 if stated is None else stated


def prefetch_bucket(problem: Problem) -> float:
    """Return how many weights each module that runs under ZeRO-3 fetches ahead."""
    stated = problem.framework.deepspeed_prefetch_bucket
    return AUTO_PREFETCH_SHARE * problem.model.hidden**2 if stated is None else stated
