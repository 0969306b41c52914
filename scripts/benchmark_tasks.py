"""Compare the prior's peak memory with real CPU steps of TRL's DPO, reward and GRPO trainers.

    scripts/setup-stacks trl
    .venv/bin/python scripts/benchmark_tasks.py [--only PATTERN]

Exits with 1 if an error is over 15%.
"""

import json
import re
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmark_common import new_parser, print_header, print_row
from real_trainers import LLAMA, deepspeed_config, measured_peaks

from autotune.inputs.config.request import load_request
from autotune.planning.explain import Explanation, explain
from autotune.schema.units import MIB

MAX_ERROR = 0.15
LAYER_PARAMETERS = 754_176

DEEP = LLAMA | {"num_hidden_layers": 12, "hidden_size": 128, "intermediate_size": 256}
DEEP |= {"num_attention_heads": 4, "vocab_size": 256}
MODELS = {
    "llama": LLAMA,
    "deep": DEEP,
    "window": DEEP | {"model_type": "mistral", "sliding_window": 16},
    "moe": LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
}

PAIRS = "job.seq_len=128 job.global_batch=4 recipe.micro_batch=2"
SHORT_PAIRS = "job.seq_len=16 job.global_batch=4 recipe.micro_batch=1"  # weights dominate
DPO = f"job.task=dpo {PAIRS}"
REWARD = f"job.task=reward {PAIRS}"
GRPO = "job.task=grpo job.seq_len=64 job.prompt_len=48 job.global_batch=4 recipe.micro_batch=2"
# With many completions and a small micro-batch, generation holds the peak.
ROLLOUTS = "job.task=grpo job.seq_len=48 job.global_batch=96 recipe.micro_batch=1"
LORA = "job.adapter=lora"
RECOMPUTE = "recipe.recompute=full"
BF16 = "recipe.precision=bf16"
PURE_BF16 = f"{BF16} recipe.master_weights=false recipe.grad_dtype=bf16"


class Case(NamedTuple):
    """A job and a recipe, with the library that shards them over two ranks, if any does."""

    name: str
    model: str
    words: str
    library: str | None = None


CASES = (
    Case("DPO", "llama", DPO),
    Case("DPO, short rows", "llama", f"job.task=dpo {SHORT_PAIRS}"),
    Case("DPO, checkpointing", "llama", f"{DPO} {RECOMPUTE}"),
    Case("DPO, mixed BF16", "llama", f"{DPO} {RECOMPUTE} {BF16}"),
    Case("DPO, pure BF16", "llama", f"{DPO} {RECOMPUTE} {PURE_BF16}"),
    Case("DPO, precomputed", "llama", f"{DPO} {RECOMPUTE} job.precompute_reference=true"),
    Case("DPO, LoRA", "llama", f"{DPO} {RECOMPUTE} {LORA}"),
    Case(
        "DPO, LoRA on experts",
        "moe",
        f"job.task=dpo {SHORT_PAIRS} job.adapter=lora job.lora_targets=experts",
    ),
    Case("Reward", "llama", REWARD),
    Case("Reward, checkpointing", "llama", f"{REWARD} {RECOMPUTE}"),
    Case("Reward, LoRA", "llama", f"{REWARD} {RECOMPUTE} {LORA}"),
    Case("GRPO", "llama", f"{GRPO} {RECOMPUTE}"),
    Case("GRPO, reference", "llama", f"{GRPO} {RECOMPUTE} job.kl_beta=0.04"),
    Case("GRPO, long prompts", "deep", f"{ROLLOUTS} {LORA} job.prompt_len=44"),
    Case("GRPO, long completions", "deep", f"{ROLLOUTS} {LORA} job.prompt_len=4"),
    Case("GRPO, sliding window", "window", f"{ROLLOUTS} {LORA} job.prompt_len=44"),
    Case("GRPO, mixed BF16", "deep", f"{ROLLOUTS} {BF16} job.prompt_len=4"),
    Case("DPO, FSDP2 ZeRO-3", "llama", f"job.task=dpo {SHORT_PAIRS} recipe.zero=3", "fsdp2"),
    Case("DPO, FSDP2 ZeRO-2", "llama", f"job.task=dpo {SHORT_PAIRS} recipe.zero=2", "fsdp2"),
    Case(
        "DPO, DeepSpeed ZeRO-3", "llama", f"job.task=dpo {SHORT_PAIRS} recipe.zero=3", "deepspeed"
    ),
    Case("GRPO, DeepSpeed ZeRO-3", "llama", f"{GRPO} {RECOMPUTE} recipe.zero=3", "deepspeed"),
    Case("GRPO, FSDP2 ZeRO-3", "llama", f"{GRPO} {RECOMPUTE} recipe.zero=3", "fsdp2"),
)


def predicted(case: Case, folder: Path) -> Explanation:
    """Write the case's config.json in the folder, and return the prior's account of it."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(MODELS[case.model]))
    words = [
        f"model={folder / 'config.json'}",
        "cluster=cpu",
        f"cluster.devices={2 if case.library else 1}",
        "cluster.memory=4GiB",
        "cluster.formats=[fp32,bf16]",
        "framework=transformers",
        "framework.target=null",
        "framework.fused_optimizer=true",  # as the Trainer's default AdamW is
        "recipe.fused_loss=true",
    ]
    if case.library:
        words += [f"recipe.sharding_backend={case.library}", "recipe.sync_each_batch=true"]
    if case.library == "deepspeed":
        # By default DeepSpeed keeps a billion parameters gathered, which here would be all of them.
        limits = ("max_reuse_distance", "max_live_parameters")
        words += [f"framework.deepspeed_{limit}={LAYER_PARAMETERS}" for limit in limits]
    if "precision" not in case.words:
        words.append("recipe.precision=fp32")
    return explain(load_request([*words, *case.words.split()]))


def as_trl_runs_it(case: Case, explanation: Explanation, folder: Path) -> dict[str, Any]:
    """Return what `trl_steps.py` needs to know of a case."""
    problem, recipe = explanation.estimate.problem, explanation.estimate.recipe
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": recipe.micro_batch,
        "gradient_accumulation_steps": problem.accumulation_steps(recipe),
        "activation_checkpointing": recipe.recompute == "full",
        "bf16": recipe.precision == "bf16",
        "model_init_kwargs": {"dtype": "float32" if recipe.master_weights else "bfloat16"},
    }
    if case.library == "deepspeed":
        arguments["deepspeed"] = deepspeed_config(problem, recipe)
    elif case.library:
        arguments["fsdp"] = True
        arguments["fsdp_config"] = {"version": 2, "reshard_after_forward": recipe.zero == 3}
        arguments["accelerator_config"] = {
            "gradient_accumulation_kwargs": {"sync_each_batch": True}
        }
    lora: dict[str, Any] = {"target_modules": "all-linear"}
    if problem.job.lora_targets:
        lora = {
            "target_modules": [],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        }
    return {"folder": str(folder), "job": asdict(problem.job), "arguments": arguments, "lora": lora}


def errors_of(cases: Sequence[Case], scratch: Path) -> list[float]:
    """Print a row for each case, and return the errors of their predicted peaks."""
    errors = []
    for library in dict.fromkeys(case.library for case in cases):
        alike = [case for case in cases if case.library == library]
        folders = [scratch / f"model{cases.index(case)}" for case in alike]
        explanations = list(map(predicted, alike, folders))
        runs = list(map(as_trl_runs_it, alike, explanations, folders))
        peaks = measured_peaks("trl_steps.py", runs, scratch, library, 2 if library else 1)
        for case, explanation, peak_bytes in zip(alike, explanations, peaks, strict=True):
            expected_bytes = explanation.estimate.prediction.peak_bytes
            errors.append(expected_bytes / peak_bytes - 1)
            sizes = (f"{size_bytes / MIB:.1f}" for size_bytes in (peak_bytes, expected_bytes))
            print_row(case.name, *sizes, f"{errors[-1]:+.1%}")
            parts = explanation.account.fullest.memory_bytes.items()
            print({name: round(size / MIB, 1) for name, size in parts if size}, file=sys.stderr)
    return errors


def main() -> int:
    """Print the table, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("--only", default="", help="the cases whose names match this")
    only = parser.parse_args().only
    cases = [case for case in CASES if re.search(only, case.name)]
    print_header("Case", "Measured, MiB", "Predicted, MiB", "Error")
    with TemporaryDirectory() as scratch:
        absolute = list(map(abs, errors_of(cases, Path(scratch))))
    print(
        f"\n{len(absolute)} cases: median absolute error {statistics.median(absolute):.1%}, "
        f"worst {max(absolute):.1%}"
    )
    return 0 if max(absolute) <= MAX_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
