"""What an emulated format's step costs beside fp32's, on one CPU core. It fails if one is over its target.

.venv/bin/python scripts/benchmark_emulation.py [--rounds N]
"""

import argparse
import statistics
import sys
from collections import defaultdict
from typing import TYPE_CHECKING

from autotune.inputs.config.baseline import stated_recipe
from autotune.inputs.config.request import load_request
from autotune.schema.formats import bits_of
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import FP8_SCALINGS, Recipe
from autotune.schema.request import Request
from autotune.tuning.runners.ray.start import warm_pool

if TYPE_CHECKING:  # Ray must not be imported before its environment is set
    from autotune.tuning.runners.ray.pool import Pool

TARGETS = {16: 2, 8: 3, 4: 6}  # by bits
COMMON = "cluster=cpu cluster.devices=1 cluster.formats=fp32 trainer.emulate=true trainer.steps=5 job.seq_len=128"
PROBLEMS = {
    "`tiny`, 128 tokens": "model=tiny job.global_batch=1",
    "`tiny`, 1,024 tokens": "model=tiny job.global_batch=8",
    "Reduced Mixtral, 1,024 tokens": "model=mixtral-8x7b model.reduced=true job.global_batch=8",
}
FORMATS = [
    *({"precision": name} for name in ("bf16", "fp16")),
    *({"precision": "fp8", "scaling": scaling} for scaling in FP8_SCALINGS),
    *({"precision": name} for name in ("mxfp8", "mxfp4", "nvfp4")),
]


def step_s(pool: "Pool", request: Request, recipe: Recipe) -> float:
    pool.submit(0, request.run(recipe), timeout_s=600)
    *_, (_, outcome) = pool.updates()
    assert isinstance(outcome, Outcome) and outcome.figures, outcome
    return outcome.figures.step_time_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=3, help="pairs of runs, fp32 and then the format"
    )
    requests = [load_request(f"{COMMON} {words}".split()) for words in PROBLEMS.values()]
    ratios: dict[tuple[str, int], list[float]] = defaultdict(list)
    rounds = parser.parse_args().rounds
    with warm_pool(requests[0], worker_groups=1) as pool:
        for request in requests:
            whole = {"micro_batch": request.problem.job.global_batch}
            plain, *recipes = (
                stated_recipe(whole | fields, request.problem, {}) for fields in [{}, *FORMATS]
            )
            for recipe in recipes:
                pairs = [
                    (step_s(pool, request, plain), step_s(pool, request, recipe))
                    for _ in range(rounds)
                ]
                ratio = statistics.median(emulated_s / plain_s for plain_s, emulated_s in pairs)
                ratios[recipe.format_name, TARGETS[bits_of(recipe.precision)]].append(ratio)

    print(f"| Format | {' | '.join(PROBLEMS)} | Target |\n|---{'|---:' * (len(PROBLEMS) + 1)}|")
    for (name, target), row in ratios.items():
        print(f"| {name} | {' | '.join(f'{ratio:.1f}x' for ratio in row)} | {target}x |")
    return int(any(max(row) > target for (_, target), row in ratios.items()))


if __name__ == "__main__":
    sys.exit(main())
