"""Put a mixed cluster's plan into words: where each stage runs, and what one pool does alone."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from autotune.display.text.lines import Line, under_heading
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.planning.pools_alone import PoolAlone, better_alone
from autotune.schema.stages import short_stages_text, stages_text
from autotune.schema.units import format_seconds


def pool_lines(cluster: ClusterPlan) -> Iterator[Line]:
    """Yield the pool of each of the best recipe's stages, and whether one pool would do better."""
    if not cluster.cluster.pools:
        return
    if cluster.ranked:
        yield from under_heading("Pools", _describe_stages(cluster.ranked[0]))
    yield "Alone", _describe_alone(cluster.pools_alone)


def arguments_alone(words: Sequence[str], alone: PoolAlone, command: Sequence[str] = ()) -> str:
    """Return a command's arguments, changed to run the same job on one pool."""
    replaced = ("job.global_batch=", "recipe.stage_devices=", "cluster.devices=")
    kept = [word for word in words if not word.lstrip("+").startswith(replaced)]
    arguments = [*kept, *alone.settings]
    if command and alone.best:  # The user's launcher counts the devices of all the pools.
        arguments += [f"cluster.devices={alone.best.problem.cluster.devices}", "--", *command]
    return shlex.join(arguments)


def _describe_stages(estimate: Estimate) -> Iterator[str]:
    """Yield a phrase for each run of stages that lie on the same pools."""
    problem, recipe = estimate.problem, estimate.recipe
    placement, chunks = problem.stage_pools(recipe), problem.chunks(recipe)
    for replicas, run in groupby(range(recipe.pp), placement.__getitem__):
        stages = list(run)
        layers = [sum(map(len, chunks[stage :: recipe.pp])) for stage in stages]
        numbers = f"stages {stages[0]}-{stages[-1]}" if stages[1:] else f"stage {stages[0]}"
        counts = Counter(replicas)
        pools = " and ".join(
            f"{name} ({count} of {len(replicas)} replicas)" if len(counts) > 1 else name
            for name, count in counts.items()
        )
        yield f"{numbers} on {pools}, with {short_stages_text(stages_text(layers))} layers"


def _describe_alone(compared: Sequence[PoolAlone]) -> str:
    alone = better_alone(compared) or compared[0]
    if alone.best is None:
        return "no pool alone has a recipe of those asked for that safely fits"
    pool = alone.best.problem.cluster.label
    step = f"{format_seconds(alone.best.prediction.step_time_s)} a step with {alone.best.name}"
    if alone.speedup is None:
        return f"{pool} alone is better: it safely fits the job, at {step}"
    close = ". That is too close to call" if alone.is_too_close_to_call else ""
    if alone.is_better:
        return f"{pool} alone is better: {alone.speedup:.2f}x as fast, at {step}{close}"
    return (
        f"the pools together are {1 / alone.speedup:.2f}x as fast as the best one alone, "
        f"{pool}, at {step}{close}"
    )
