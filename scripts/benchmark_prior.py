"""Compare the prior with real trials on this machine's CPU, for randomly drawn legal recipes.

.venv/bin/python scripts/benchmark_prior.py [--recipes N] [--seed N]
"""

import random
import statistics

from benchmark_common import measure, new_parser

from autotune.inputs.config.request import load_request
from autotune.priors.predict import predict
from autotune.schema.units import format_bytes
from autotune.search.space import legal_space
from autotune.tuning.runners.ray.start import warm_pool

COMMON = "cluster=cpu precision=all parallelism=all trainer.steps=5"
PROBLEMS = {
    "Llama-style": "model=tiny",
    "long sequences": "model=tiny job.seq_len=1024 job.global_batch=4",
    "GPT-2-style, large vocabulary": (
        "model=gpt2 model.layers=3 model.hidden=192 model.ffn_hidden=768 model.vocab=20001 "
        "job.global_batch=4"
    ),
    "Qwen3-style, weights dominate": (
        "model=qwen3-8b model.layers=6 model.hidden=384 model.heads=8 model.kv_heads=2 "
        "model.ffn_hidden=1024 model.vocab=8000 job.seq_len=32 job.global_batch=4"
    ),
    "experts, and a window that does not divide the sequence": (
        "model=mixtral-8x7b model.reduced=true model.layers=5 model.expert_ffn_hidden=160 "
        "model.sliding_window=150 job.seq_len=400 job.global_batch=4 job.expert_imbalance=2"
    ),
}


def print_summary(name: str, errors: list[float]) -> None:
    """Print the median size and the range of some relative errors."""
    print(
        f"{name}: median absolute error {statistics.median(map(abs, errors)):.1%}, "
        f"from {min(errors):+.1%} to {max(errors):+.1%}"
    )


def main() -> None:
    """Print each trial's errors, and then their summary."""
    parser = new_parser(__doc__)
    parser.add_argument("--recipes", type=int, default=15, help="for each problem")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    requests = {name: load_request(f"{COMMON} {words}".split()) for name, words in PROBLEMS.items()}
    memory_errors = []
    time_errors = []
    with warm_pool(next(iter(requests.values())), worker_groups=1) as pool:
        for name, request in requests.items():
            print(name)
            legal = list(legal_space(request.problem, request.axes, for_trials=True).recipes)
            count = min(arguments.recipes, len(legal))
            recipes = random.Random(arguments.seed).sample(legal, count)
            for recipe, prediction in predict(request.problem, recipes).items():
                figures = measure(pool, request.run(recipe))
                memory_errors.append(prediction.peak_bytes / figures.peak_bytes - 1)
                time_errors.append(prediction.step_time_s / figures.step_time_s - 1)
                print(
                    f"  {recipe.label:<44} peak {format_bytes(figures.peak_bytes):>10}, predicted "
                    f"{memory_errors[-1]:+6.1%}; step time predicted {time_errors[-1]:+4.0%}",
                    flush=True,
                )
    print_summary("peak memory", memory_errors)
    print_summary("step time", time_errors)


if __name__ == "__main__":
    main()
