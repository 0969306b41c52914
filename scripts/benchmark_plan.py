"""How fast the prior is: against llm-analysis on the same recipes, and as whole `plan` processes.

.venv/bin/pip install --no-deps llm-analysis==0.2.2 fire termcolor   # its own pins are years old
.venv/bin/python scripts/benchmark_plan.py

Exits 1 if the ratio misses its target.
"""

import logging
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np

from autotune.inputs.config.request import load_request
from autotune.priors.predict import estimate_recipes
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.search.space import legal_space

TARGET = 100
ROUNDS = 5
LLAMA = "model=llama3-70b cluster=h100 cluster.devices=64 job.seq_len=8192 job.global_batch=128"
PLANS = {
    "Llama-3-70B on 64 H100s": f"{LLAMA} framework=megatron",
    "DeepSeek-V3 on 16,384": "model=deepseek-v3 cluster=h100 cluster.devices=16384 job.global_batch=16384",
}


def score_with_llm_analysis(problem: Problem, recipe: Recipe) -> None:
    from llm_analysis.analysis import ActivationRecomputation, DSZeRO, LLMAnalysis
    from llm_analysis.config import ModelConfig, ParallelismConfig, get_gpu_config_by_name

    model = problem.model
    shape = ModelConfig(
        "model", model.layers, model.heads, model.hidden, model.vocab, problem.job.seq_len
    )
    shape.num_key_value_heads, shape.ffn_embed_dim = model.kv_heads, model.ffn_hidden
    layout = ParallelismConfig(tp_size=recipe.tp, pp_size=recipe.pp, dp_size=problem.dp(recipe))
    with suppress(
        AssertionError
    ):  # that is how it says that a recipe does not fit, and it counts as scored
        LLMAnalysis(
            shape, get_gpu_config_by_name("h100-sxm-80gb"), parallelism_config=layout
        ).training(
            batch_size_per_gpu=recipe.micro_batch,
            global_batch_size=problem.job.global_batch,
            seq_len=problem.job.seq_len,
            activation_recomputation=ActivationRecomputation[
                "NONE" if recipe.recompute == "none" else "FULL"
            ],
            ds_zero=DSZeRO(recipe.zero),
        )


def compare() -> float:
    """Ours lists the legal recipes and prices them all. Theirs gets a sample of those that it can express."""
    logging.disable()
    request = load_request(LLAMA.split())
    problem, recipes = (
        request.problem,
        legal_space(request.problem, request.axes | {"offload": ()}).recipes,
    )
    expressible = np.flatnonzero(recipes.have("cp", 1) & recipes.have("vpp", 1))
    sample = [
        recipes[row] for row in np.random.default_rng(0).choice(expressible, 1000, replace=False)
    ]
    score_with_llm_analysis(problem, sample[0])  # its imports are not timed
    ours, theirs = [], []
    for _ in range(ROUNDS):
        start_s = time.process_time()
        estimate_recipes(problem, legal_space(problem, request.axes | {"offload": ()}).recipes)
        ours.append(len(recipes) / (time.process_time() - start_s))
        start_s = time.process_time()
        for recipe in sample:
            score_with_llm_analysis(problem, recipe)
        theirs.append(len(sample) / (time.process_time() - start_s))
    ratio = statistics.median(mine / other for mine, other in zip(ours, theirs, strict=True))
    print(
        f"Recipes a CPU-second: {statistics.median(ours):,.0f}, against llm-analysis's {statistics.median(theirs):,.0f}"
    )
    print(f"Ratio: {ratio:.0f}x (target {TARGET}x)")
    return ratio


def time_plan(name: str, words: str) -> None:
    times_s, peaks_kib = [], []
    for _ in range(ROUNDS):
        start_s = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "autotune", "plan", *words.split()], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        times_s.append(time.perf_counter() - start_s)
        peaks_kib.append(usage.ru_maxrss)
    print(f"{name}: {statistics.median(times_s):.2f} s, {max(peaks_kib) / 1024:.0f} MiB")


if __name__ == "__main__":
    for plan in PLANS.items():  # first, since a child's peak memory starts from its parent's
        time_plan(*plan)
    sys.exit(compare() < TARGET)
