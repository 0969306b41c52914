"""Print what solving the pipeline's stages gains in some plans, and the CPU time that it adds.

    .venv/bin/python scripts/benchmark_stages.py

The gain is the predicted speed of the best safe recipe, over that of the best with even stages.
The last column is the further gain from solving eight times as many recipes.
"""

import time
from dataclasses import replace

from benchmark_common import new_parser, print_header, print_row

from autotune.inputs.config.request import load_request
from autotune.planning.ranker import Ranker
from autotune.planning.ranking import Ranking
from autotune.planning.stage_choices import MOST_SOLVED
from autotune.planning.stage_search import with_solved_stages
from autotune.priors.uncertainty import SAFE
from autotune.schema.stages import STAGE_FIELDS

H100S = "cluster=h100 cluster.devices"
PLANS = (
    f"model=llama3-70b {H100S}=32",
    f"model=llama3-70b {H100S}=32 framework=megatron",
    f"model=llama3-405b {H100S}=1024 framework=megatron",
    f"model=nemotron-h-56b {H100S}=32 framework=megatron",
    f"model=deepseek-v3 model.mtp_layers=1 {H100S}=512 framework=megatron",
    "model=deepseek-v3 model.mtp_layers=1 cluster=b200 cluster.devices=2048 framework=megatron",
    "model=llama3-70b cluster=32xh100+64xa100-80gb framework=megatron",
)


def best_s(ranking: Ranking) -> float:
    """Return the step time of the fastest recipe that safely fits."""
    estimates = ranking.estimates
    is_safe = estimates.fit_probability >= SAFE
    return float(estimates.step_time_s.min(where=is_safe, initial=float("inf")))


def main() -> None:
    new_parser(__doc__).parse_args()
    print_header("Plan", "Gain", "CPU time added", "Gain from solving more")
    for words in PLANS:
        request = load_request(words.split())
        problem, ranker = request.problem, Ranker.for_plan(request)
        even_axes = request.axes | dict.fromkeys(STAGE_FIELDS, (None,))
        even = ranker.rank(problem, even_axes, SAFE)
        choices = ranker.stage_choices(problem, request.axes)

        started_s = time.process_time()
        solved_s = best_s(with_solved_stages(even, choices, SAFE, borderline=False))
        added_s = time.process_time() - started_s
        more = replace(choices, most_solved=8 * MOST_SOLVED)
        more_s = best_s(with_solved_stages(even, more, SAFE, borderline=False))
        gain, further_gain = best_s(even) / solved_s - 1, solved_s / more_s - 1
        print_row(f"`{words}`", f"{gain:.1%}", f"{added_s:.2f} s", f"{further_gain:.1%}")


if __name__ == "__main__":
    main()
