"""The rule of where collectives may be quantised. It keeps to what DeepSpeed's ZeRO++ can do."""

from autotune.rules.fields.table import RuleTable
from autotune.rules.legal import Legal
from autotune.schema.problem import Problem

RULES = RuleTable()


@RULES.add
def _collective_dtype(
    problem: Problem,
    tp: int,
    pp: int,
    ep: int,
    sharding_backend: str | None,
    zero: int,
    shard_group: int | None,
    fp8_param_gather: bool,
) -> Legal:
    cluster = problem.cluster
    if cluster.devices == 1:
        return _off("one device sends nothing")
    if not _has_zeropp(problem, sharding_backend):
        return _off(
            "only the built-in trainer and DeepSpeed (sharding_backend=deepspeed) have ZeRO++"
        )
    if zero != 3:
        return _off("ZeRO++ quantises the collectives of zero=3")
    if tp * pp * ep > 1 or shard_group not in (None, cluster.devices):
        return _off(
            "ZeRO++ exchanges gradients among all ranks, so it needs tp=1, pp=1, ep=1 and "
            "shard_group=null (secondary_shard_group keeps backward's gathers inside a node)"
        )
    if len({pool.devices_on_a_node for pool in cluster.pools}) > 1:
        return _off("ZeRO++ needs the same number of devices on every node")
    if problem.job.adapter == "qlora":
        return _off("job.adapter=qlora already gathers its weights in 4 bits")
    if fp8_param_gather:
        return _off("fp8_param_gather=true already gathers the weights in 8 bits")
    return Legal((None, "int8"), "ZeRO++ has one format")


def _off(rule: str) -> Legal:
    return Legal((None,), rule)


def _has_zeropp(problem: Problem, sharding_backend: str | None) -> bool:
    library = sharding_backend or problem.framework.sharding
    if problem.framework.built_in and library == "fsdp2":
        return True
    return library in ("deepspeed", "generic")
