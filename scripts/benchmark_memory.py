"""The prior's peak memory against the trainer's, for each technique, on four CPU ranks. It fails beyond 10%.

.venv/bin/python scripts/benchmark_memory.py [--only PATTERN]
"""

import argparse
import re
import statistics
import sys
from collections.abc import Iterator

from autotune.frameworks.legality import broken_limit
from autotune.inputs.config.baseline import stated_recipe
from autotune.inputs.config.request import load_request
from autotune.priors.predict import predict
from autotune.schema.errors import BadInput
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.tuning.runners.ray.start import warm_pool

TARGET = 0.10
COMMON = "cluster=cpu cluster.devices=4 cluster.memory=1GiB trainer.steps=3 job.global_batch=16 model.reduced=true"
LONG = "job.seq_len=512 job.expert_imbalance=1.5"  # activations dominate
WIDE = "job.seq_len=16 model.hidden=384 model.head_dim=48 model.vocab=4096"  # weights dominate
PROBLEMS = {
    "Llama, long": f"model=llama3-8b {LONG} model.layers=6",
    "Llama, wide": f"model=llama3-8b {WIDE} model.layers=7 model.ffn_hidden=1024",
    "DeepSeek-V3, long": f"model=deepseek-v3 {LONG}",
    "gpt-oss, long": f"model=gpt-oss-20b {LONG}",
    "OLMoE, wide": f"model=olmoe-1b-7b {WIDE} model.expert_ffn_hidden=192",
}
TECHNIQUES = {
    "plain": {},
    "ZeRO-1": {"zero": 1},
    "ZeRO-2": {"zero": 2},
    "ZeRO-3": {"zero": 3},
    "hybrid sharding": {"zero": 3, "shard_group": 2},
    "second copy": {"zero": 3, "secondary_shard_group": 2},
    "tp": {"tp": 2},
    "tp + sp": {"tp": 2, "sequence_parallel": True},
    "cp": {"cp": 2},
    "GPipe": {"pp": 2, "pp_schedule": "gpipe"},
    "1F1B": {"pp": 4},
    "interleaved": {"pp": 2, "vpp": 2},
    "zero-bubble": {"pp": 2, "pp_schedule": "zero_bubble"},
    "1F1B + ZeRO-3": {"pp": 2, "zero": 3},
    "ep": {"ep": 4},
    "ep + tp + ZeRO-3": {"ep": 2, "tp": 2, "zero": 3},
    "token rounding": {"ep": 2, "token_rounding": True},
    "selective recompute": {"recompute": "selective"},
    "full recompute": {"recompute": "full"},
    "BF16": {"precision": "bf16"},
    "FP16": {"precision": "fp16"},
    "MXFP8": {"precision": "mxfp8"},
    "NVFP4 + selective": {"precision": "nvfp4", "recompute": "selective"},
    "BF16 gradients": {"precision": "bf16", "grad_dtype": "bf16"},
    "BF16 gradients + ZeRO-3": {"precision": "bf16", "grad_dtype": "bf16", "zero": 3},
    "no master weights": {"precision": "bf16", "master_weights": False},
    "no master weights + ZeRO-3": {"precision": "bf16", "master_weights": False, "zero": 3},
    "8-bit AdamW": {"optimizer": "adamw8bit"},
    "8-bit AdamW + ZeRO-1": {"optimizer": "adamw8bit", "zero": 1},
    "compile": {"compile": True},
    "compile + selective": {"compile": True, "recompute": "selective"},
}


def legal_cases(requests: dict[str, Request], only: str) -> Iterator[tuple[str, str, Recipe]]:
    for technique, fields in TECHNIQUES.items():
        for name, request in requests.items():
            try:
                recipe = stated_recipe(
                    {"micro_batch": 2, "precision": "fp32", **fields}, request.problem, {}
                )
            except BadInput:
                continue
            if re.search(only, f"{technique} {name}") and not broken_limit(request.problem, recipe):
                yield technique, name, recipe


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="the techniques or problems whose names match this pattern"
    )
    requests = {
        name: load_request(f"{COMMON} {words} trainer.emulate=true".split())
        for name, words in PROBLEMS.items()
    }
    errors: dict[str, dict[str, float]] = {}
    cases = list(legal_cases(requests, parser.parse_args().only))
    with warm_pool(next(iter(requests.values())), worker_groups=1) as pool:
        for technique, name, recipe in cases:
            pool.submit(0, requests[name].run(recipe), timeout_s=900)
            *_, (_, outcome) = pool.updates()
            assert isinstance(outcome, Outcome) and outcome.figures, outcome
            measured = outcome.figures.peak_bytes
            error = predict(requests[name].problem, [recipe])[recipe].peak_bytes / measured - 1
            errors.setdefault(technique, {})[name] = error
            print(
                f"{technique}, {name}: {measured:,} bytes, predicted {error:+.1%}", file=sys.stderr
            )

    print(f"| Technique | {' | '.join(PROBLEMS)} |\n|---{'|---:' * len(PROBLEMS)}|")
    for technique, row in errors.items():
        print(
            f"| {technique} | {' | '.join(f'{row[name]:+.1%}' if name in row else '' for name in PROBLEMS)} |"
        )
    sizes = [abs(error) for row in errors.values() for error in row.values()]
    print(
        f"\n{len(sizes)} trials: median absolute error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}"
    )
    return int(max(sizes) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
