"""The rules of where weights, gradients and optimizer state are kept, and of when they move."""

from typing import get_args

from autotune.rules.counts import divisors, micro_batches_of
from autotune.rules.fields.table import RuleTable, switch
from autotune.rules.legal import Legal
from autotune.schema.offload import PARAMETERS_ONLY, OffloadPart, offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import ShardingBackend

RULES = RuleTable()

NOT_DISTRIBUTED = "on one device the command is not distributed, and the Trainer then refuses FSDP"


def _has_replicas(problem: Problem, tp: int, pp: int) -> bool:
    """Return whether several data-parallel or context-parallel ranks have the same weights."""
    return problem.cluster.devices > tp * pp


def _at_link_boundaries(problem: Problem, tp: int, groups: tuple[int, ...]) -> list[int]:
    """Return the groups that end where the links get slower: at a pair of devices, or at a node."""
    boundaries = [problem.cluster.linked_devices]
    if problem.cluster.pair_gb_per_s:
        boundaries.append(2)
    return [ranks for ranks in groups if ranks * tp in boundaries]


def _is_not_distributed(problem: Problem) -> bool:
    return problem.cluster.devices == 1 and problem.framework.is_unsharded_command


@RULES.add
def _sharding_backend(problem: Problem) -> Legal:
    backends, own = get_args(ShardingBackend), problem.framework.sharding
    return Legal((None, *backends), null_means=own if own in backends else None)


@RULES.add
def _offload(problem: Problem) -> Legal:
    cluster = problem.cluster
    if cluster.unified_memory or cluster.platform == "mps":
        return Legal(("none",), f"{cluster.device} shares one memory with its host")
    if _is_not_distributed(problem):
        return Legal(("none", "activations"), NOT_DISTRIBUTED)
    combinations: list[tuple[str, ...]] = [()]
    for part in get_args(OffloadPart):
        if part != "disk" or cluster.disk_bytes:
            combinations += [(*parts, part) for parts in combinations]
    combinations += [
        tuple(PARAMETERS_ONLY if part == "parameters" else part for part in parts)
        for parts in combinations
        if "parameters" in parts and "optimizer" not in parts
    ]
    states = ("optimizer", "parameters", "disk")
    return Legal(
        tuple("+".join(parts) or "none" for parts in combinations),
        "offloading to disk needs cluster.disk, the capacity there",
        searched=("none", "activations", *states, *(f"activations+{state}" for state in states)),
    )


@RULES.add
def _zero(problem: Problem, tp: int, pp: int, offload: str) -> Legal:
    if _is_not_distributed(problem):
        return Legal((0,), NOT_DISTRIBUTED)
    nothing_to_shard = not _has_replicas(problem, tp, pp)
    if "parameters" in offloaded(offload) and not nothing_to_shard:
        return Legal((3,), "streaming parameters needs zero=3")
    # A pipeline keeps its gathered weights, which makes stages 2 and 3 the same.
    searched = (0, 1, 3) if pp > 1 else None
    return Legal((0, 1, 2, 3), "ZeRO has stages 0 to 3", searched=searched, alike=nothing_to_shard)


@RULES.add
def _offload_share(
    problem: Problem, sharding_backend: str | None, offload: str, zero: int
) -> Legal:
    any_share = Legal((1.0, 0.75, 0.5, 0.25), allows_any=True)
    if offload == "activations":
        if problem.framework.layer_library == "transformer_engine" or problem.framework.built_in:
            return any_share
        return Legal((1.0,), "only Transformer Engine offloads the activations of some layers")
    if offloaded(offload) - {"activations"} != {"optimizer"}:
        return Legal((1.0,), "a share needs an offload of the optimizer or of activations alone")
    backend = sharding_backend or problem.framework.sharding
    if backend in ("fsdp1", "fsdp2") and problem.framework.offload_runtime != "per_tensor":
        return Legal((1.0,), "torch's FSDP offloads all of the optimizer or none")
    if backend == "deepspeed" and zero != 3:
        return Legal((1.0,), "DeepSpeed offloads a part of the optimizer only under zero=3")
    return any_share


@RULES.add
def _shard_group(problem: Problem, tp: int, pp: int, zero: int) -> Legal:
    ranks = problem.cluster.devices // (tp * pp)
    groups = divisors(ranks)[1:] if zero else ()
    worth_searching = groups[:-1] if zero == 3 else ()
    return Legal(
        (None, *groups),
        f"a shard group needs zero above 0, and must divide dp x cp = {ranks}",
        searched=(None, *_at_link_boundaries(problem, tp, worth_searching)),
    )


@RULES.add
def _secondary_shard_group(
    problem: Problem, tp: int, pp: int, zero: int, shard_group: int | None
) -> Legal:
    ranks = shard_group or problem.cluster.devices // (tp * pp)
    groups = divisors(ranks)[1:-1] if zero == 3 else ()
    return Legal(
        (None, *groups),
        "a second copy needs zero=3, "
        f"and a group that is a part of the {ranks} ranks that share the first",
        searched=(None, *_at_link_boundaries(problem, tp, groups)),
    )


@RULES.add
def _sync_each_batch(
    problem: Problem,
    tp: int,
    cp: int,
    pp: int,
    micro_batch: int,
    sharding_backend: str | None,
    zero: int,
) -> Legal:
    if sharding_backend == "deepspeed":
        return Legal((True,), "DeepSpeed reduces sharded gradients after every micro-batch")
    accumulates = micro_batches_of(problem, tp, cp, pp, micro_batch) > 1
    matters = accumulates and zero >= 2 and _has_replicas(problem, tp, pp)
    # Whole gradients undo much of the sharding, so only a framework that defaults to them tries.
    is_usual = problem.framework.usual.get("sync_each_batch") is False
    return Legal((True, False), searched=None if is_usual else (True,), has_no_effect=not matters)


@RULES.add
def _sharded_loading(problem: Problem, tp: int, pp: int, zero: int) -> Legal:
    matters = zero >= 2 and _has_replicas(problem, tp, pp)
    return Legal((True, False), has_no_effect=not matters)


@RULES.add
def _dp_overlap(problem: Problem, tp: int, pp: int) -> Legal:
    return Legal((True, False), has_no_effect=not _has_replicas(problem, tp, pp))


@RULES.add
def _optimizer_in_backward(
    problem: Problem, tp: int, cp: int, pp: int, micro_batch: int, balanced_muon: bool
) -> Legal:
    if balanced_muon:
        rule = "balanced_muon=true steps all matrices at once, and backward yields them in turn"
        return Legal((False,), rule)
    return switch(
        problem.job.grad_clip is None and micro_batches_of(problem, tp, cp, pp, micro_batch) == 1,
        "updating during backward needs job.grad_clip=null and one micro-batch a step",
    )
