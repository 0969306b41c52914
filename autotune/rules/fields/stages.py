"""The rules of what each pipeline stage holds, recomputes and runs on.

These fields have too many values to list, so each rule tests the value that is stated.
"""

import math
from collections import Counter

from autotune.rules.fields.table import RuleTable
from autotune.rules.legal import Legal
from autotune.schema.placement import stages_fill_pools
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice
from autotune.schema.stages import stage_counts, stage_pool_names

RULES = RuleTable()


@RULES.add
def _stage_devices(problem: Problem, tp: int, cp: int, pp: int) -> Legal:
    cluster = problem.cluster
    if not cluster.pools:
        return Legal((None,), "it needs a mixed cluster, such as cluster=32xh100+64xa100-80gb")
    stage_size = cluster.devices // pp
    dp = stage_size // (tp * cp)

    def broken_rule(value: Choice) -> str | None:
        stages = stage_pool_names(str(value))
        if len(stages) != pp:
            return f"it needs an entry for each of the pp={pp} stages, and has {len(stages)}"
        used: Counter[str] = Counter()
        for names in stages:
            if dp % len(names):
                return f"the {len(names)} parts of {'+'.join(names)} must divide dp={dp}"
            for name in names:
                used[name] += stage_size // len(names)
        if unknown := used.keys() - set(cluster.pool_names):
            return f"{min(unknown)} is none of the pools {', '.join(cluster.pool_names)}"
        for name, pool in zip(cluster.pool_names, cluster.pools, strict=True):
            if used[name] != pool.devices:
                return (
                    f"a stage has {stage_size} devices, so it puts {used[name]} on {name}, "
                    f"which has {pool.devices}"
                )
        return None

    fewest_stages = cluster.devices // math.gcd(*(pool.devices for pool in cluster.pools))
    rule = (
        f"each stage must lie within one pool of {cluster.label}, so that only the pipeline's "
        f"traffic passes between pools. That needs a pp that is a multiple of {fewest_stages}, "
        f"and pp is {pp}. To spread a stage's replicas over pools, state it as in "
        f"recipe.stage_devices={'+'.join(cluster.pool_names)}"
    )
    return Legal((None,) if stages_fill_pools(cluster, pp) else (), rule, broken_rule=broken_rule)


@RULES.add
def _stage_layers(problem: Problem, pp: int, vpp: int) -> Legal:
    def broken_rule(value: Choice) -> str | None:
        counts, layers = stage_counts(str(value)), problem.model.layers
        # The sum comes first, since it is wrong whichever pp is tried.
        if sum(counts) != layers:
            return f"the counts must add up to model.layers={layers}, and come to {sum(counts)}"
        if len(counts) != pp * vpp:
            return _one_count_for_each_chunk(pp, vpp, len(counts))
        return None

    return Legal((None,), broken_rule=broken_rule)


@RULES.add
def _stage_recompute(
    problem: Problem,
    pp: int,
    vpp: int,
    stage_layers: str | None,
    recompute_modules: str | None,
    recompute: str,
    recompute_share: float,
) -> Legal:
    if recompute == "none":
        return Legal((None,), "it needs a recompute mode, such as recipe.recompute=full")
    if recompute_modules:
        return Legal((None,), f"recompute_modules={recompute_modules} applies to every layer")
    if recompute_share != 1:
        return Legal((None,), f"it takes the place of recompute_share={recompute_share}")

    def broken_rule(value: Choice) -> str | None:
        counts = stage_counts(str(value))
        if len(counts) != pp * vpp:
            return _one_count_for_each_chunk(pp, vpp, len(counts))
        chunks = problem.split_layers(pp * vpp, stage_layers)
        for number, (count, chunk) in enumerate(zip(counts, chunks, strict=True), start=1):
            if count > len(chunk):
                return f"entry {number} recomputes {count} layers, and has only {len(chunk)}"
        return None

    return Legal((None,), broken_rule=broken_rule)


def _one_count_for_each_chunk(pp: int, vpp: int, counts: int) -> str:
    if vpp == 1:
        return f"it needs a count for each of the pp={pp} stages, and has {counts}"
    return f"it needs a count for each of the pp x vpp = {pp * vpp} chunks, and has {counts}"
