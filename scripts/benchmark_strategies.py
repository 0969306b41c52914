"""What each memory strategy saves and costs, measured beside the prior. It fails if a peak or a saving is off by 10%.

.venv/bin/python scripts/benchmark_strategies.py [--only PATTERN]
"""

import argparse
import re
import statistics
import sys
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from autotune.inputs.config.request import load_request
from autotune.planning.explain import explain
from autotune.schema.outcome import Figures, Outcome, Prediction
from autotune.schema.units import MIB
from autotune.tuning.runners.ray.start import warm_pool

if TYPE_CHECKING:
    from autotune.tuning.runners.ray.pool import Pool

TARGET = 0.10
RUNS_BY_DEVICES = {
    1: 1,
    2: 3,
}  # the leanest counts: gloo's threads are sometimes late to free a buffer
COMMON = "cluster=cpu cluster.memory=1GiB cluster.disk=2GiB trainer.steps=7 job.grad_clip=null model.reduced=true"
LONG = "job.seq_len=512 job.expert_imbalance=1.5"  # activations dominate
WIDE = "job.seq_len=32 model.hidden=384 model.head_dim=48 model.vocab=2048"  # weights dominate
PROBLEMS = {
    "long": f"model=llama3-8b {LONG} model.layers=8",
    "long, experts": f"model=deepseek-v3 {LONG}",
    "vocabulary": f"model=qwen2.5-1.5b {LONG} model.vocab=8192",  # logits dominate, and the table is tied
    "wide": f"model=llama3-8b {WIDE} model.layers=8 model.ffn_hidden=1024",
    "wide, experts": f"model=olmoe-1b-7b {WIDE} model.expert_ffn_hidden=192",
    "wide, tied": f"model=gpt2 {WIDE} model.layers=6 model.ffn_hidden=1536",
}
LONG_ONES, WIDE_ONES = ("long", "long, experts"), ("wide", "wide, experts", "wide, tied")
BF16, ZERO3, IN_BACKWARD = (
    "recipe.precision=bf16",
    "recipe.zero=3",
    "recipe.optimizer_in_backward=true",
)
LEANEST = "recipe.offload=activations+parameters recipe.recompute=full recipe.fused_loss=true"


class Strategy(NamedTuple):
    words: str
    problems: tuple[str, ...]
    beside: str = ""  # what it is compared with, and added to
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
    "recompute, offload and chunked loss": Strategy(LEANEST, ("long", "vocabulary", "wide")),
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


def words_of(problem: str, devices: int, *more: str) -> str:
    sizes = f"cluster.devices={devices} job.global_batch={2 * devices} recipe.micro_batch=2 recipe.precision=fp32"
    return " ".join([COMMON, sizes, "trainer.emulate=true", PROBLEMS[problem], *more]).strip()


@cache
def figures(pool: "Pool", words: str) -> tuple[Figures, Prediction]:
    request = load_request(words.split())
    estimate = explain(request).estimate
    runs = []
    for _ in range(RUNS_BY_DEVICES[request.problem.cluster.devices]):
        pool.submit(0, request.run(estimate.recipe), timeout_s=900)
        *_, (_, outcome) = pool.updates()
        assert isinstance(outcome, Outcome) and outcome.figures, outcome
        runs.append(outcome.figures)
    return min(runs, key=lambda each: each.peak_bytes), estimate.prediction


def rows(pool: "Pool", devices: int, only: str) -> Iterator[tuple[str, list[float], str]]:
    """Each with its strategy, its errors and its line."""
    for name, strategy in STRATEGIES.items():
        for problem in strategy.problems:
            if strategy.devices == devices and re.search(only, f"{name} {problem}"):
                before, said_before = figures(pool, words_of(problem, devices, strategy.beside))
                after, said = figures(
                    pool, words_of(problem, devices, strategy.beside, strategy.words)
                )
                saved, said_saved = (
                    before.peak_bytes - after.peak_bytes,
                    said_before.peak_bytes - said.peak_bytes,
                )
                errors = [said.peak_bytes / after.peak_bytes - 1, said_saved / saved - 1]
                cells = (
                    *(
                        name,
                        problem,
                        f"{before.peak_bytes / MIB:.1f}",
                        f"{after.peak_bytes / MIB:.1f}",
                    ),
                    *(f"{error:+.1%}" for error in errors),
                    f"{before.tokens_per_s_per_device / after.tokens_per_s_per_device:.2f}x",
                    f"{said_before.tokens_per_s_per_device / said.tokens_per_s_per_device:.2f}x",
                )
                print(line := f"| {' | '.join(cells)} |", file=sys.stderr)
                yield name, errors, line


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="the strategies or problems whose names match this pattern"
    )
    only, found = parser.parse_args().only, []
    for devices in RUNS_BY_DEVICES:
        with warm_pool(load_request(words_of("long", devices).split()), worker_groups=1) as pool:
            found += rows(pool, devices, only)

    headers = (
        "Peak without, MiB",
        "With, MiB",
        "Error in peak",
        "Error in saving",
        "Time a token",
        "Predicted",
    )
    print(f"| Strategy | Problem | {' | '.join(headers)} |\n|---|---{'|---:' * len(headers)}|")
    for *_, line in sorted(found, key=lambda row: list(STRATEGIES).index(row[0])):
        print(line)
    peaks, savings = ([abs(errors[index]) for _, errors, _ in found] for index in range(2))
    for name, sizes in (("peaks", peaks), ("savings", savings)):
        print(
            f"\n{len(sizes)} {name}: median absolute error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}"
        )
    return int(max(*peaks, *savings) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
