"""Time whole `plan` processes, and the prior against llm-analysis on the same recipes.

    .venv/bin/pip install --no-deps llm-analysis==0.2.2 fire termcolor   # its pins are years old
    .venv/bin/python scripts/benchmark_plan.py

Exits with 1 if the prior is less than 100 times as fast.
"""

import logging
import statistics
import sys
import time
from contextlib import suppress

import numpy as np
from benchmark_common import new_parser, resources_used_by

from autotune.inputs.config.request import load_request
from autotune.priors.predict import estimate_recipes
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.search.space import legal_space

MIN_SPEEDUP = 100
ROUNDS = 5
LLAMA = "model=llama3-70b cluster=h100 cluster.devices=64 job.seq_len=8192 job.global_batch=128"
PLANS = {
    "Llama-3-70B on 64 H100s": f"{LLAMA} framework=megatron",
    "DeepSeek-V3 on 16,384": (
        "model=deepseek-v3 cluster=h100 cluster.devices=16384 job.global_batch=16384"
    ),
}


def estimate_with_llm_analysis(problem: Problem, recipe: Recipe) -> None:
    """Have llm-analysis estimate one recipe, and discard the result."""
    from llm_analysis.analysis import ActivationRecomputation, DSZeRO, LLMAnalysis
    from llm_analysis.config import ModelConfig, ParallelismConfig, get_gpu_config_by_name

    model = problem.model
    shape = ModelConfig(
        "model", model.layers, model.heads, model.hidden, model.vocab, problem.job.seq_len
    )
    shape.num_key_value_heads = model.kv_heads
    shape.ffn_embed_dim = model.ffn_hidden
    gpu = get_gpu_config_by_name("h100-sxm-80gb")
    layout = ParallelismConfig(tp_size=recipe.tp, pp_size=recipe.pp, dp_size=problem.dp(recipe))
    recompute = ActivationRecomputation["NONE" if recipe.recompute == "none" else "FULL"]
    # An assertion is how it says that a recipe does not fit, which counts as an estimate.
    with suppress(AssertionError):
        LLMAnalysis(shape, gpu, parallelism_config=layout).training(
            batch_size_per_gpu=recipe.micro_batch,
            global_batch_size=problem.job.global_batch,
            seq_len=problem.job.seq_len,
            activation_recomputation=recompute,
            ds_zero=DSZeRO(recipe.zero),
        )


def compare_with_llm_analysis() -> float:
    """Print and return how many times as many recipes the prior estimates in a CPU-second.

    The prior lists the legal recipes and estimates them all. llm-analysis gets a sample of those
    that it can express.
    """
    logging.disable()
    request = load_request(LLAMA.split())
    problem = request.problem
    axes = request.axes | {"offload": ()}
    recipes = legal_space(problem, axes).recipes
    expressible = np.flatnonzero(recipes.have("cp", 1) & recipes.have("vpp", 1))
    rows = np.random.default_rng(0).choice(expressible, 1000, replace=False)
    sample = [recipes[row] for row in rows]
    estimate_with_llm_analysis(problem, sample[0])  # so that its imports are not timed

    our_rates = []
    their_rates = []
    for _ in range(ROUNDS):
        start_s = time.process_time()
        estimate_recipes(problem, legal_space(problem, axes).recipes)
        our_rates.append(len(recipes) / (time.process_time() - start_s))
        start_s = time.process_time()
        for recipe in sample:
            estimate_with_llm_analysis(problem, recipe)
        their_rates.append(len(sample) / (time.process_time() - start_s))
    speedup = float(np.median(np.divide(our_rates, their_rates)))
    print(
        f"Recipes a CPU-second: {statistics.median(our_rates):,.0f}, "
        f"against llm-analysis's {statistics.median(their_rates):,.0f}: {speedup:.0f}x"
    )
    return speedup


def time_plan(name: str, words: str) -> None:
    """Print the median time and the peak memory of a whole `plan` process."""
    times_s = []
    peaks_kib = []
    for _ in range(ROUNDS):
        start_s = time.perf_counter()
        peaks_kib.append(resources_used_by(["plan", *words.split()]).ru_maxrss)
        times_s.append(time.perf_counter() - start_s)
    print(f"{name}: {statistics.median(times_s):.2f} s, {max(peaks_kib) / 1024:.0f} MiB")


def main() -> int:
    """Print both measurements, and return the exit status."""
    new_parser(__doc__).parse_args()
    # These go first, since a child's peak memory starts from its parent's.
    for name, words in PLANS.items():
        time_plan(name, words)
    return 0 if compare_with_llm_analysis() >= MIN_SPEEDUP else 1


if __name__ == "__main__":
    sys.exit(main())
