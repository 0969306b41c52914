"""Measure what each memory strategy saves and costs, beside what the prior predicts.

    .venv/bin/python scripts/benchmark_strategies.py [--only PATTERN]

Exits with 1 if the prediction of a peak or of a saving is off by over 10%.
"""

import re
import statistics
import sys
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from benchmark_common import measure, new_parser, print_header, print_row

from autotune.inputs.config.request import load_request
from autotune.planning.explain import explain
from autotune.schema.outcome import Figures
from autotune.schema.prediction import Prediction
from autotune.schema.units import MIB
from autotune.tuning.runners.ray.start import warm_pool

if TYPE_CHECKING:
    from autotune.tuning.runners.ray.pool import Pool

MAX_ERROR = 0.10
# The run with the lowest peak counts, since gloo's threads are sometimes late to free a buffer.
RUNS_BY_DEVICES = {1: 1, 2: 3}
COMMON = (
    "cluster=cpu cluster.memory=1GiB cluster.disk=2GiB trainer.steps=7 trainer.emulate=true "
    "job.grad_clip=null model.reduced=true recipe.micro_batch=2 recipe.precision=fp32"
)
LONG = "job.seq_len=512 job.expert_imbalance=1.5"  # activations dominate
WIDE = "job.seq_len=32 model.hidden=384 model.head_dim=48 model.vocab=2048"  # weights dominate
PROBLEMS = {
    "long": f"model=llama3-8b {LONG} model.layers=8",
    "long, experts": f"model=deepseek-v3 {LONG}",
    # Logits dominate, and the embedding is tied.
    "vocabulary": f"model=qwen2.5-1.5b {LONG} model.vocab=8192",
    "wide": f"model=llama3-8b {WIDE} model.layers=8 model.ffn_hidden=1024",
    "wide, experts": f"model=olmoe-1b-7b {WIDE} model.expert_ffn_hidden=192",
    "wide, tied": f"model=gpt2 {WIDE} model.layers=6 model.ffn_hidden=1536",
}
LONG_ONES = ("long", "long, experts")
WIDE_ONES = ("wide", "wide, experts", "wide, tied")
BF16 = "recipe.precision=bf16"
ZERO3 = "recipe.zero=3"
IN_BACKWARD = "recipe.optimizer_in_backward=true"
LOWEST_MEMORY = "recipe.offload=activations+parameters recipe.recompute=full recipe.fused_loss=true"


class Strategy(NamedTuple):
    """The settings that turn a memory strategy on, and where it is measured."""

    words: str
    problems: tuple[str, ...]
    beside: str = ""
    """The settings that it is added to, and compared with."""
    devices: int = 1


STRATEGIES = {
    "recompute, all layers": Strategy("recipe.recompute=full", LONG_ONES),
    "recompute, half of them": Strategy(
        "recipe.recompute=full recipe.recompute_share=0.5", LONG_ONES
    ),
    "recompute, the MLP": Strategy("recipe.recompute=mlp", LONG_ONES),
    "recompute, unfused attention": Strategy(
        "recipe.recompute=attention", ("long",), "recipe.attention_kernel=math"
    ),
    "chunked loss": Strategy("recipe.fused_loss=true", ("vocabulary",)),
    "chunked loss, BF16": Strategy("recipe.fused_loss=true", ("vocabulary",), BF16),
    "fused norms": Strategy("recipe.fused_norm=true", LONG_ONES, f"recipe.fused_norm=false {BF16}"),
    "step in backward": Strategy(IN_BACKWARD, WIDE_ONES),
    "step in backward, BF16": Strategy(IN_BACKWARD, ("wide",), BF16),
    "step in backward, ZeRO-3": Strategy(IN_BACKWARD, ("wide",), ZERO3, 2),
    "offload activations": Strategy("recipe.offload=activations", LONG_ONES),
    "offload activations, ZeRO-3": Strategy("recipe.offload=activations", ("long",), ZERO3, 2),
    "offload optimizer": Strategy("recipe.offload=optimizer", WIDE_ONES),
    "offload optimizer, BF16": Strategy("recipe.offload=optimizer", ("wide",), BF16),
    "offload optimizer, replicas": Strategy("recipe.offload=optimizer", ("wide",), BF16, 2),
    "offload optimizer, ZeRO-2": Strategy(
        "recipe.offload=optimizer", ("wide",), f"recipe.zero=2 {BF16}", 2
    ),
    "offload optimizer, ZeRO-3": Strategy("recipe.offload=optimizer", ("wide",), ZERO3, 2),
    "offload parameters": Strategy("recipe.offload=parameters", WIDE_ONES),
    "offload parameters, ZeRO-3": Strategy(
        "recipe.offload=parameters", ("wide",), f"{ZERO3} {BF16}", 2
    ),
    "offload to disk": Strategy("recipe.offload=disk", ("wide",)),
    "offload to disk, in backward": Strategy(f"recipe.offload=disk {IN_BACKWARD}", ("wide",)),
    "recompute, offload and chunked loss": Strategy(LOWEST_MEMORY, ("long", "vocabulary", "wide")),
    "8-bit AdamW": Strategy("recipe.optimizer=adamw8bit", ("wide",)),
    "GaLore": Strategy("recipe.optimizer=galore", WIDE_ONES),
    "GaLore, ZeRO-1": Strategy("recipe.optimizer=galore", ("wide",), "recipe.zero=1", 2),
    "8-bit GaLore in backward": Strategy(
        f"recipe.optimizer=galore8bit {IN_BACKWARD}",
        ("wide",),
        f"recipe.master_weights=false {BF16}",
    ),
    "Muon": Strategy("recipe.optimizer=muon", WIDE_ONES),
    "Muon, ZeRO-3": Strategy("recipe.optimizer=muon", ("wide",), ZERO3, 2),
    "LoRA": Strategy("job.adapter=lora", WIDE_ONES, BF16),
    "LoRA of queries and values": Strategy(
        "job.adapter=lora job.lora_targets=query,value", ("long",)
    ),
    "LoRA, ZeRO-3": Strategy("job.adapter=lora", ("wide",), f"{ZERO3} {BF16}", 2),
    "QLoRA": Strategy("job.adapter=qlora", ("wide", "wide, tied"), BF16),
    "QLoRA, ZeRO-3": Strategy("job.adapter=qlora", ("wide",), f"{ZERO3} {BF16}", 2),
    "DoRA": Strategy("job.adapter=dora", ("wide",), BF16),
    "lengths up to half of seq_len": Strategy("job.lengths=80,256", ("long",)),
    "packing, with recompute": Strategy(
        "recipe.recompute=full", ("long",), "job.lengths=80,256 job.packing=true"
    ),
}


class Result(NamedTuple):
    """What a strategy did for one problem. The fields are the table's columns."""

    strategy: str
    problem: str
    peak_without_bytes: float
    peak_with_bytes: float
    peak_error: float
    saving_error: float
    slowdown: float
    predicted_slowdown: float


def words_of(problem: str, devices: int, *more: str) -> str:
    """Return the settings of a problem on so many devices, followed by `more`."""
    sizes = f"cluster.devices={devices} job.global_batch={2 * devices}"
    return " ".join([COMMON, sizes, PROBLEMS[problem], *more]).strip()


@cache
def measured_and_predicted(pool: "Pool", words: str) -> tuple[Figures, Prediction]:
    """Run the recipe that the settings name, and return its figures and the prior's."""
    request = load_request(words.split())
    estimate = explain(request).estimate
    repeats = RUNS_BY_DEVICES[request.problem.cluster.devices]
    runs = [measure(pool, request.run(estimate.recipe)) for _ in range(repeats)]
    return min(runs, key=lambda figures: figures.peak_bytes), estimate.prediction


def compare(pool: "Pool", name: str, problem: str) -> Result:
    """Run a problem with and without the named strategy."""
    strategy = STRATEGIES[name]
    without = words_of(problem, strategy.devices, strategy.beside)
    before, predicted_before = measured_and_predicted(pool, without)
    after, predicted_after = measured_and_predicted(pool, f"{without} {strategy.words}")
    saved_bytes = before.peak_bytes - after.peak_bytes
    return Result(
        strategy=name,
        problem=problem,
        peak_without_bytes=before.peak_bytes,
        peak_with_bytes=after.peak_bytes,
        peak_error=predicted_after.peak_bytes / after.peak_bytes - 1,
        saving_error=(predicted_before.peak_bytes - predicted_after.peak_bytes) / saved_bytes - 1,
        slowdown=before.tokens_per_s_per_device / after.tokens_per_s_per_device,
        predicted_slowdown=(
            predicted_before.tokens_per_s_per_device / predicted_after.tokens_per_s_per_device
        ),
    )


def results_on(devices: int, only: str) -> Iterator[Result]:
    """Yield the results of the strategies that need so many devices."""
    with warm_pool(load_request(words_of("long", devices).split()), worker_groups=1) as pool:
        for name, strategy in STRATEGIES.items():
            for problem in strategy.problems:
                if strategy.devices == devices and re.search(only, f"{name} {problem}"):
                    print(f"{name}: {problem}", file=sys.stderr)
                    yield compare(pool, name, problem)


def print_table(results: list[Result]) -> None:
    """Print the results in the order of STRATEGIES."""
    print_header(
        *("Strategy", "Problem", "Peak without, MiB", "With, MiB"),
        *("Error in peak", "Error in saving", "Time a token", "Predicted"),
    )
    for result in sorted(results, key=lambda result: list(STRATEGIES).index(result.strategy)):
        print_row(
            result.strategy,
            result.problem,
            f"{result.peak_without_bytes / MIB:.1f}",
            f"{result.peak_with_bytes / MIB:.1f}",
            f"{result.peak_error:+.1%}",
            f"{result.saving_error:+.1%}",
            f"{result.slowdown:.2f}x",
            f"{result.predicted_slowdown:.2f}x",
        )


def main() -> int:
    """Print the table and its summary, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("--only", default="", help="the strategies or problems that match this")
    only = parser.parse_args().only

    results = [result for devices in RUNS_BY_DEVICES for result in results_on(devices, only)]
    print_table(results)
    peak_errors = [abs(result.peak_error) for result in results]
    saving_errors = [abs(result.saving_error) for result in results]
    for name, errors in (("peaks", peak_errors), ("savings", saving_errors)):
        print(
            f"\n{len(errors)} {name}: median absolute error {statistics.median(errors):.1%}, "
            f"worst {max(errors):.1%}"
        )
    return 0 if max(peak_errors + saving_errors) <= MAX_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
