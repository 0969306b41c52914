"""Check that pruning finds what a whole list of recipes finds, and time the largest plans.

    .venv/bin/python scripts/benchmark_pruning.py

Exits with 1 if pruning loses over 1% of speed on some problem, or if a large plan takes over
10 CPU-seconds or 2 GB.
"""

import random
import sys
from collections.abc import Iterator

import numpy as np
from benchmark_common import new_parser, resources_used_by

from autotune.inputs.config.request import load_request
from autotune.planning.ranker import Ranker
from autotune.priors.uncertainty import SAFE
from autotune.schema.errors import BadInput
from autotune.schema.recipe import RECIPE_FIELDS
from autotune.schema.request import Request

MOST_CPU_S = 10
MOST_BYTES = 2e9
MOST_LOSS = 0.01
WHOLE_LIST_SIZES = range(200_000, 2_000_000)
PRUNED_OVER = 20_000
PLACES = 10

ALL_GROUPS = "parallelism=all memory=all precision=all"
DEEPSEEK = (
    f"model=deepseek-v3 cluster=b200 cluster.devices=2048 job.global_batch=16384 {ALL_GROUPS}"
)
EVERY_FIELD = " ".join(f"recipe.{field}=auto" for field in RECIPE_FIELDS if field != "precision")
LARGE_PLANS = {
    "every group": DEEPSEEK,
    "every field": f"{DEEPSEEK} {EVERY_FIELD}",
    "every group, in Megatron": f"{DEEPSEEK} framework=megatron",
    "every field, in Megatron": f"{DEEPSEEK} framework=megatron {EVERY_FIELD}",
}
DEVICES_BY_MODEL = {
    "llama3-8b": (8, 32),
    "llama3-70b": (32, 128),
    "llama3-405b": (256, 1024),
    "mixtral-8x7b": (16, 64),
    "qwen3-235b-a22b": (128, 256),
    "deepseek-v3": (512, 2048),
}
KNOBS = ("moe_dispatcher", "moe_overlap", "cuda_graphs", "recompute_modules", "grad_dtype")


def random_problems(seed: int) -> Iterator[tuple[str, Request]]:
    """Yield random requests whose spaces are large, but can still be listed."""
    rng = random.Random(seed)
    while True:
        model = rng.choice(list(DEVICES_BY_MODEL))
        devices = rng.choice(DEVICES_BY_MODEL[model])
        words = [
            f"model={model}",
            f"cluster={rng.choice(['a100-80gb', 'h100', 'b200'])}",
            f"cluster.devices={devices}",
            f"framework={rng.choice(['native', 'megatron', 'torchtitan'])}",
            f"job.seq_len={rng.choice([4096, 8192, 32768])}",
            f"job.global_batch={devices * rng.choice([1, 2, 8])}",
            *rng.sample(ALL_GROUPS.split(), rng.randint(1, 3)),
            *(f"recipe.{field}=auto" for field in rng.sample(KNOBS, rng.randint(0, 3))),
        ]
        try:
            request = load_request([*words, "recipe.offload=none"])
            space = Ranker(most_listed=PRUNED_OVER).space(request.problem, request.axes)
        except BadInput:
            continue
        if space.unlisted and int(space.unlisted.count) in WHOLE_LIST_SIZES:
            yield " ".join(words), request


def listed_step_times_s(request: Request, most_listed: int) -> np.ndarray:
    """Return the step times in a plan's list of the recipes that safely fit."""
    ranker = Ranker(refines=False, most_listed=most_listed)
    ranking = ranker.rank(request.problem, request.axes, request.search.likely_to_fit)
    return ranking.estimates.step_time_s[ranking.varied(ranking.fastest_first(SAFE), PLACES)]


def worst_loss(problems: int, seed: int) -> float:
    """Print what pruning loses on each of so many problems, and return the most."""
    losses = []
    for words, request in random_problems(seed):
        whole_s = listed_step_times_s(request, 2 * WHOLE_LIST_SIZES.stop)
        if not len(whole_s):
            continue
        pruned_s = np.append(listed_step_times_s(request, PRUNED_OVER), [np.inf] * PLACES)
        by_place = pruned_s[: len(whole_s)] / whole_s - 1
        print(
            f"{by_place[0]:6.1%} on the best, {by_place.max():6.1%} at worst in the list: {words}"
        )
        losses.append(by_place[0])
        if len(losses) == problems:
            break
    same = sum(loss < 1e-6 for loss in losses)
    print(f"The same best step time on {same} of {problems}. The worst loss is {max(losses):.1%}.")
    return float(max(losses))


def is_quick(name: str, words: str) -> bool:
    """Print the time and the memory of a whole `plan` process, and return whether they will do."""
    used = resources_used_by(["plan", *words.split()])
    cpu_s, peak_bytes = used.ru_utime + used.ru_stime, used.ru_maxrss * 1024
    print(f"DeepSeek-V3 on 2,048 B200s, {name}: {cpu_s:.1f} CPU-s, {peak_bytes / 1e9:.2f} GB")
    return cpu_s < MOST_CPU_S and peak_bytes < MOST_BYTES


def main() -> int:
    """Print both measurements, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("--problems", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # These go first, since a child's peak memory starts from its parent's.
    are_quick = [is_quick(name, words) for name, words in LARGE_PLANS.items()]
    loss = worst_loss(arguments.problems, arguments.seed)
    return 0 if all(are_quick) and loss <= MOST_LOSS else 1


if __name__ == "__main__":
    sys.exit(main())
