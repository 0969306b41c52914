"""Compare the prior's peak memory with the trainer's, for each technique, on four CPU ranks.

    .venv/bin/python scripts/benchmark_memory.py [--only PATTERN]

Exits with 1 if an error is over 10%.
"""

import re
import statistics
import sys
from collections.abc import Iterator

from benchmark_common import measure, new_parser, print_header, print_row

from autotune.frameworks.legality import broken_limit
from autotune.inputs.config.baseline import stated_recipe
from autotune.inputs.config.request import load_request
from autotune.priors.predict import predict
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.tuning.runners.ray.start import warm_pool

MAX_ERROR = 0.10
COMMON = (
    "cluster=cpu cluster.devices=4 cluster.memory=1GiB trainer.steps=3 trainer.emulate=true "
    "job.global_batch=16 model.reduced=true"
)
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
    "simplest": {},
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
    "Muon + ZeRO-1": {"optimizer": "muon", "zero": 1},
    "balanced Muon": {"optimizer": "muon", "balanced_muon": True},
    "balanced Muon + ZeRO-1": {"optimizer": "muon", "balanced_muon": True, "zero": 1},
    "balanced Muon + ZeRO-3": {"optimizer": "muon", "balanced_muon": True, "zero": 3},
    "compile": {"compile": True},
    "compile + selective": {"compile": True, "recompute": "selective"},
}


def legal_cases(requests: dict[str, Request], only: str) -> Iterator[tuple[str, str, Recipe]]:
    """Yield the technique, the problem's name and the recipe of each case that can run."""
    for technique, fields in TECHNIQUES.items():
        stated = {"micro_batch": 2, "precision": "fp32", **fields}
        for name, request in requests.items():
            try:
                recipe = stated_recipe(stated, request.problem, {})
            except BadInput:
                continue
            if re.search(only, f"{technique} {name}") and not broken_limit(request.problem, recipe):
                yield technique, name, recipe


def main() -> int:
    """Print the table, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("--only", default="", help="the techniques or problems that match this")
    only = parser.parse_args().only

    requests = {name: load_request(f"{COMMON} {words}".split()) for name, words in PROBLEMS.items()}
    cases = list(legal_cases(requests, only))
    errors: dict[str, dict[str, float]] = {}
    with warm_pool(next(iter(requests.values())), worker_groups=1) as pool:
        for technique, name, recipe in cases:
            request = requests[name]
            peak_bytes = measure(pool, request.run(recipe)).peak_bytes
            error = predict(request.problem, [recipe])[recipe].peak_bytes / peak_bytes - 1
            errors.setdefault(technique, {})[name] = error
            print(f"{technique}, {name}: {peak_bytes:,} bytes, error {error:+.1%}", file=sys.stderr)

    print_header("Technique", *PROBLEMS)
    for technique, row in errors.items():
        print_row(technique, *(f"{row[name]:+.1%}" if name in row else "" for name in PROBLEMS))
    absolute = [abs(error) for row in errors.values() for error in row.values()]
    print(
        f"\n{len(absolute)} trials: median absolute error {statistics.median(absolute):.1%}, "
        f"worst {max(absolute):.1%}"
    )
    return 0 if max(absolute) <= MAX_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
