"""Compare the prior's peak memory with real CPU steps of the Trainer under DDP, FSDP and DeepSpeed.

    scripts/setup-stacks trl
    .venv/bin/python scripts/benchmark_sharding.py [--only PATTERN]

Exits with 1 if an error is over 5%.
"""

import json
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmark_common import new_parser, print_header, print_row
from real_trainers import LLAMA, deepspeed_config, measured_peaks

from autotune.frameworks.transformers.configs import nf4_config, peft_config
from autotune.inputs.config.request import load_request
from autotune.planning.explain import Explanation, explain
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.units import MIB

MAX_ERROR = 0.05
# A layer has 0.75 million parameters. In the wider vocabulary, each end is as large as three.
MODELS = {
    "llama": LLAMA,
    "wide": LLAMA | {"vocab_size": 8192},
    "deep": LLAMA | {"vocab_size": 256, "num_hidden_layers": 12},
    "tied": LLAMA | {"vocab_size": 8192, "tie_word_embeddings": True},
}

FSDP1_STRATEGIES = {2: "SHARD_GRAD_OP", 3: "FULL_SHARD"}

FP32 = "recipe.precision=fp32"
PURE = "recipe.master_weights=false recipe.grad_dtype=bf16"
GRADS_16 = "recipe.grad_dtype=bf16"
NO_SYNC = "recipe.sync_each_batch=false"
LONG = "job.seq_len=256"  # activations hold the peak, and not the weights' state
KEEP = "recipe.recompute=none"
REENTRANT = f"framework.reentrant_recompute=true {LONG} {PURE}"
LORA, QLORA = "job.adapter=lora", "job.adapter=qlora"
FP32_LORA = f"{LORA} job.fp32_frozen_weights=true"
# By default DeepSpeed would keep a billion parameters gathered, and step as many at once.
SMALL = (
    "framework.deepspeed_max_reuse_distance=1000000 framework.deepspeed_sub_group=1000000 "
    "framework.deepspeed_max_live_parameters=1000000"
)
OFFLOAD = "recipe.offload=optimizer"
WHOLE_LOADING = f"recipe.sharded_loading=false {LORA} job.lora_rank=2"
BUCKET = "framework.deepspeed_reduce_bucket=3000000"


class Case(NamedTuple):
    """A job and a recipe, with the library that spreads them over the ranks."""

    library: str
    name: str
    words: str
    model: str = "llama"
    ranks: int = 2
    micro_batches: int = 2


def _one_process(name: str, words: str, model: str = "llama") -> Case:
    return Case("One process", name, words, model, ranks=1)


def _fsdp_cases(library: str) -> list[Case]:
    zero2, zero3 = "recipe.zero=2", "recipe.zero=3"
    return [
        Case(library, "ZeRO-3", zero3),
        Case(library, "ZeRO-3, no accumulation", zero3, "wide", micro_batches=1),
        Case(library, "ZeRO-3, FP32", f"{zero3} {FP32}", "wide"),
        Case(library, "ZeRO-3, pure BF16", f"{zero3} {PURE}", "wide"),
        Case(library, "ZeRO-3, tied", zero3, "tied"),
        Case(library, "ZeRO-3, long rows", f"{zero3} {LONG}"),
        Case(library, "ZeRO-3, no checkpointing", f"{zero3} {LONG} {KEEP}"),
        Case(library, "ZeRO-3, no_sync", f"{zero3} {NO_SYNC}"),
        Case(library, "ZeRO-3, no_sync, tied", f"{zero3} {NO_SYNC}", "tied"),
        Case(library, "ZeRO-3, no_sync, long rows", f"{zero3} {NO_SYNC} {PURE} {LONG}"),
        Case(library, "ZeRO-2", zero2),
        Case(library, "ZeRO-2, no_sync", f"{zero2} {NO_SYNC}", "wide"),
        Case(library, "ZeRO-2, long rows", f"{zero2} {LONG}"),
        Case(library, "ZeRO-3, LoRA", f"{zero3} {LORA}", "wide"),
        Case(library, "ZeRO-3, LoRA, long rows", f"{zero3} {LORA} {LONG}"),
        Case(library, "ZeRO-3, LoRA on fp32", f"{zero3} {FP32_LORA}", "wide"),
        Case(library, "ZeRO-2, LoRA", f"{zero2} {LORA} {PURE}"),
        Case(library, "ZeRO-3, QLoRA", f"{zero3} {QLORA} {PURE}"),
        Case(library, "ZeRO-3, 4 ranks", zero3, "wide", ranks=4),
        Case(library, "ZeRO-3, no_sync, 4 ranks", f"{zero3} {NO_SYNC} {PURE}", ranks=4),
    ]


def _deepspeed_cases() -> list[Case]:
    library = "DeepSpeed"
    zero1, zero2, zero3 = (f"recipe.zero={stage} {GRADS_16}" for stage in (1, 2, 3))
    overlap = "recipe.dp_overlap=true"
    return [
        Case(library, "ZeRO-1", zero1),
        Case(library, "ZeRO-1, long rows", f"{zero1} {LONG} {KEEP}"),
        Case(library, "ZeRO-1, fp32 gradients", "recipe.zero=1"),
        Case(library, "ZeRO-2", zero2),
        Case(library, "ZeRO-2, no accumulation", zero2, "wide", micro_batches=1),
        Case(library, "ZeRO-2, FP32", f"recipe.zero=2 {FP32}"),
        Case(library, "ZeRO-2, fp32 gradients", "recipe.zero=2"),
        Case(library, "ZeRO-2, long rows", f"{zero2} {LONG} {KEEP}"),
        Case(library, "ZeRO-2, large bucket", f"{zero2} {BUCKET}"),
        Case(library, "ZeRO-2, two buckets", f"{zero2} {BUCKET} {overlap}", "tied"),
        Case(library, "ZeRO-2, LoRA", f"{zero2} {LORA} {BUCKET}"),
        Case(library, "ZeRO-2, QLoRA", f"{zero2} {QLORA}"),
        Case(library, "ZeRO-3", f"{zero3} {SMALL}"),
        Case(library, "ZeRO-3, tied", f"{zero3} {SMALL}", "tied"),
        Case(library, "ZeRO-3, fp32 gradients", f"recipe.zero=3 {SMALL}", "wide"),
        Case(library, "ZeRO-3, long rows", f"{zero3} {SMALL} {LONG}"),
        Case(library, "ZeRO-3, large bucket", f"{zero3} {SMALL} {BUCKET}"),
        Case(library, "ZeRO-3, default limits", zero3),
        Case(library, "ZeRO-3, default limits, long rows", f"{zero3} {LONG} {KEEP}"),
        Case(library, "ZeRO-3, LoRA", f"{zero3} {SMALL} {LORA}", "wide"),
        Case(library, "ZeRO-3, LoRA, default limits", f"{zero3} {LORA}"),
        Case(library, "ZeRO-2, offload", f"{zero2} {OFFLOAD}", "wide"),
        Case(library, "ZeRO-3, offload", f"{zero3} {SMALL} {OFFLOAD}", "wide"),
        Case(library, "ZeRO-3, whole loading", f"{zero3} {SMALL} {WHOLE_LOADING}", "deep"),
        Case(library, "ZeRO-2, 4 ranks", zero2, "wide", ranks=4),
        Case(library, "ZeRO-3, 4 ranks", f"{zero3} {SMALL}", "wide", ranks=4),
    ]


CASES = (
    _one_process("LoRA", LORA),
    _one_process("LoRA on fp32", FP32_LORA, "wide"),
    _one_process("LoRA on fp32, long rows", f"{FP32_LORA} {LONG}"),
    _one_process("LoRA on fp32, no checkpointing", f"{FP32_LORA} {LONG} {KEEP}"),
    _one_process("QLoRA", QLORA),
    _one_process("QLoRA, long rows", f"{QLORA} {LONG} {KEEP}"),
    _one_process("QLoRA, upcast", f"{QLORA} job.kbit_upcast=true", "wide"),
    _one_process("QLoRA, upcast, long rows", f"{QLORA} job.kbit_upcast=true {LONG}"),
    _one_process("QLoRA, upcast, no checkpointing", f"{QLORA} job.kbit_upcast=true {LONG} {KEEP}"),
    Case("DDP", "Mixed BF16", ""),
    Case("DDP", "LoRA on fp32", f"{FP32_LORA} {KEEP}"),
    Case("DDP", "Pure BF16, tied", PURE, "tied", micro_batches=1),
    Case("DDP", "Long rows", f"{LONG} {KEEP}"),
    Case("DDP", "LoRA", LORA),
    Case("FSDP1", "ZeRO-3, reentrant", f"recipe.zero=3 {REENTRANT}", "deep"),
    Case("FSDP1", "ZeRO-3, reentrant, LoRA", f"recipe.zero=3 {REENTRANT} {LORA}", "deep"),
    *_fsdp_cases("FSDP1"),
    *_fsdp_cases("FSDP2"),
    *_deepspeed_cases(),
)


def predicted(case: Case, folder: Path) -> Explanation:
    """Write the case's config.json in the folder, and return the prior's account of it."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODELS[case.model]))
    return explain(load_request([f"model={folder / 'config.json'}", *settings_of(case)]))


def settings_of(case: Case) -> list[str]:
    """Return all of a case's settings but for its model."""
    defaults = [
        "cluster=cpu",
        f"cluster.devices={case.ranks}",
        "cluster.memory=4GiB",
        "cluster.formats=[fp32,bf16]",
        "framework=transformers",
        "framework.target=null",
        "framework.fused_optimizer=true",  # as the Trainer's default AdamW is
        "job.seq_len=16",
        f"job.global_batch={case.ranks * case.micro_batches}",
        "job.kbit_upcast=false",
        "recipe.micro_batch=1",
        "recipe.precision=bf16",
        "recipe.recompute=full",
        "recipe.fused_loss=false",
        "recipe.zero=0",
    ]
    if "recipe.zero" in case.words:
        defaults += [f"recipe.sharding_backend={case.library.lower()}"]
    if case.library.startswith("FSDP") and case.micro_batches > 1:
        defaults += ["recipe.sync_each_batch=true"]
    if case.library == "DeepSpeed":
        defaults += ["recipe.grad_dtype=fp32", "recipe.dp_overlap=false"]
    by_key = {word.partition("=")[0]: word for word in [*defaults, *case.words.split()]}
    return list(by_key.values())


def as_the_trainer_runs_it(problem: Problem, recipe: Recipe, folder: Path) -> dict[str, Any]:
    """Return what `trainer_steps.py` needs to know of a case."""
    job, in_bf16 = problem.job, recipe.precision == "bf16"
    # Accelerate makes FSDP's master weights from 16-bit ones, and DeepSpeed makes its own.
    loads_fp32 = recipe.master_weights and job.adapter == "none" and not recipe.zero
    loads_fp32 = loads_fp32 or problem.fp32_frozen_weights
    is_reentrant = problem.framework.reentrant_recompute
    arguments = {
        "per_device_train_batch_size": recipe.micro_batch,
        "gradient_accumulation_steps": problem.accumulation_steps(recipe),
        "activation_checkpointing": recipe.recompute == "full" and not is_reentrant,
        "bf16": in_bf16 and recipe.master_weights,
        "optim": "adamw_torch_fused" if problem.framework.fused_optimizer else "adamw_torch",
        "ddp_find_unused_parameters": False,
    }
    if recipe.sharding_backend == "deepspeed":
        arguments["deepspeed"] = deepspeed_config(problem, recipe)
    elif recipe.zero:
        arguments |= _fsdp_arguments(recipe)
    return {
        "folder": str(folder),
        "seq_len": job.seq_len,
        "global_batch": job.global_batch,
        "arguments": arguments,
        # Under FSDP1, Accelerate reads this and ignores the Trainer's `reshard_after_forward`.
        "variables": {"FSDP_SHARDING_STRATEGY": FSDP1_STRATEGIES.get(recipe.zero, "NO_SHARD")},
        "model_keywords": {"dtype": "bfloat16" if in_bf16 and not loads_fp32 else "float32"},
        "nf4": nf4_config(problem, recipe) if job.adapter == "qlora" else None,
        "sharded_loading": recipe.sharded_loading,
        "offloads": recipe.steps_on_host,
        "reentrant": is_reentrant,
        "kbit_upcast": problem.kbit_upcast,
        "lora": peft_config(problem) if job.adapter != "none" else None,
        "fp32_adapters": recipe.master_weights,
    }


def _fsdp_arguments(recipe: Recipe) -> dict[str, Any]:
    config: dict[str, Any] = {"version": 2, "reshard_after_forward": recipe.zero == 3}
    if recipe.sharding_backend == "fsdp1":
        config = {
            "version": 1,
            "backward_prefetch": "backward_pre",  # as in torch, and in Accelerate's own configs
            "use_orig_params": False,
            "sync_module_states": False,  # It needs a GPU.
        }
    accumulation = {"sync_each_batch": recipe.sync_each_batch}
    return {
        "fsdp": True,
        "fsdp_config": config,
        "accelerator_config": {"gradient_accumulation_kwargs": accumulation},
    }


def compared(cases: Sequence[Case], scratch: Path) -> Iterator[tuple[Case, int, int]]:
    """Yield each case with its measured and its predicted peak. Like cases share their ranks."""
    for (library, ranks), group in groupby(cases, lambda case: (case.library, case.ranks)):
        alike = list(group)
        folders = [scratch / case.model for case in alike]
        estimates = [predicted(*pair).estimate for pair in zip(alike, folders, strict=True)]
        runs = [
            as_the_trainer_runs_it(estimate.problem, estimate.recipe, folder)
            for estimate, folder in zip(estimates, folders, strict=True)
        ]
        peaks = measured_peaks("trainer_steps.py", runs, scratch, library.lower(), ranks)
        for case, estimate, peak_bytes in zip(alike, estimates, peaks, strict=True):
            yield case, peak_bytes, estimate.prediction.peak_bytes


def main() -> int:
    """Print the table, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("--only", default="", help="the cases whose library and name match this")
    only = parser.parse_args().only
    cases = [case for case in CASES if re.search(only, f"{case.library} {case.name}")]
    print_header("Library", "Case", "Measured, MiB", "Predicted, MiB", "Error")
    errors = []
    with TemporaryDirectory() as scratch:
        for case, measured_bytes, predicted_bytes in compared(cases, Path(scratch)):
            error = predicted_bytes / measured_bytes - 1
            errors.append(abs(error))
            sizes = (f"{size_bytes / MIB:.1f}" for size_bytes in (measured_bytes, predicted_bytes))
            print_row(case.library, case.name, *sizes, f"{error:+.1%}")
    print(
        f"\n{len(errors)} cases: median absolute error {statistics.median(errors):.1%}, "
        f"worst {max(errors):.1%}"
    )
    return 0 if max(errors) <= MAX_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
