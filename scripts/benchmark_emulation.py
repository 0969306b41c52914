"""Time a step in each emulated format against an fp32 step, on one CPU core.

    .venv/bin/python scripts/benchmark_emulation.py [--rounds N]

Exits with 1 if a format is slower than MAX_SLOWDOWN_BY_BITS allows.
"""

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from benchmark_common import measure, new_parser, print_header, print_row

from autotune.inputs.config.baseline import stated_recipe
from autotune.inputs.config.request import load_request
from autotune.schema.formats import bits_of
from autotune.schema.recipe import FP8_SCALINGS, Recipe
from autotune.schema.request import Request
from autotune.tuning.runners.ray.start import warm_pool

if TYPE_CHECKING:  # Ray must not be imported before its environment is set
    from autotune.tuning.runners.ray.pool import Pool

MAX_SLOWDOWN_BY_BITS = {16: 2, 8: 3, 4: 6}
COMMON = (
    "cluster=cpu cluster.devices=1 cluster.formats=fp32 "
    "trainer.emulate=true trainer.steps=5 job.seq_len=128"
)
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


def slowdowns(pool: "Pool", request: Request, rounds: int) -> Iterator[tuple[Recipe, float]]:
    """Yield each format's recipe, and the median ratio of its step time to fp32's."""
    whole_batch = {"micro_batch": request.problem.job.global_batch}
    fp32 = stated_recipe(whole_batch, request.problem, {})
    for fields in FORMATS:
        recipe = stated_recipe(whole_batch | fields, request.problem, {})
        ratios = []
        for _ in range(rounds):
            fp32_s = measure(pool, request.run(fp32)).step_time_s
            ratios.append(measure(pool, request.run(recipe)).step_time_s / fp32_s)
        yield recipe, statistics.median(ratios)


def main() -> int:
    """Print the table, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="pairs of runs for each format")
    rounds = parser.parse_args().rounds

    requests = [load_request(f"{COMMON} {words}".split()) for words in PROBLEMS.values()]
    ratios: dict[str, list[float]] = defaultdict(list)
    allowed = {}
    with warm_pool(requests[0], worker_groups=1) as pool:
        for request in requests:
            for recipe, ratio in slowdowns(pool, request, rounds):
                ratios[recipe.format_name].append(ratio)
                allowed[recipe.format_name] = MAX_SLOWDOWN_BY_BITS[bits_of(recipe.precision)]

    print_header("Format", *PROBLEMS)
    for name, row in ratios.items():
        print_row(name, *(f"{ratio:.1f}x" for ratio in row))
    too_slow = [name for name, row in ratios.items() if max(row) > allowed[name]]
    for name in too_slow:
        print(f"{name} takes more than {allowed[name]}x as long as fp32.", file=sys.stderr)
    return 1 if too_slow else 0


if __name__ == "__main__":
    sys.exit(main())
