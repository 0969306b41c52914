"""Check the reading of config.json files against transformers itself.

  benchmark_models.py types     every causal and image-text type that builds from its defaults
  benchmark_models.py memory    the predicted peak against real CPU steps of small models
  benchmark_models.py time      the CPU time of a plan for a new config, a cached one and a preset

Name some model types after the word to check only those.
"""

import json
import os
import statistics
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import transformers
from benchmark_common import new_parser, print_header, print_row, resources_used_by
from trainer_memory import measured_peak_bytes
from transformers.models.auto import modeling_auto

from autotune.inputs.config.request import load_request
from autotune.inputs.huggingface import reader
from autotune.priors.predict import predict
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.trainers.profiling.answers import answer
from autotune.trainers.profiling.resizing import reduced

AUTO_CLASSES = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "image-text": (
        transformers.AutoModelForImageTextToText,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
}
SMALL_TYPES = """
    llama qwen3 gemma2 gemma3_text gemma4_text gpt2 gpt_neox phi3 olmo3 granite smollm3 cohere2 opt
    bloom starcoder2 mixtral qwen3_moe deepseek_v3 gpt_oss glm4_moe llama4_text qwen3_next
    qwen3_5_text nemotron_h mamba2 lfm2 bert modernbert t5 vit
"""
PRECISIONS = {
    "fp32": {"precision": "fp32", "grad_dtype": "fp32"},
    "autocast": {"precision": "bf16", "grad_dtype": "fp32"},
    "bf16": {"precision": "bf16", "grad_dtype": "bf16", "master_weights": False},
}
TIMED_TYPES = ("llama", "deepseek_v3", "gemma4", "nemotron_h", "qwen3_5_moe")


def count_types(folder: Path, names: Sequence[str]) -> None:
    """Plan every type from the config.json that transformers saves, and compare the counts."""
    print_header("Types", "Build", "Exact", "Miscounted", "Refused", "Have layers that did not run")
    for family, (auto_class, types) in AUTO_CLASSES.items():
        results: dict[str, str] = {}
        for name in types:
            if names and name not in names:
                continue
            try:
                with torch.device("meta"):
                    model = auto_class.from_config(transformers.AutoConfig.for_model(name))
            except Exception:  # Its defaults are no model.
                continue
            model.config.architectures = [type(model).__name__]
            model.config.save_pretrained(folder / name)
            results[name] = _compared(folder / name, model.num_parameters())
        counts = Counter(results.values())
        named = [
            ", ".join(name for name, result in results.items() if result == kind) or "none"
            for kind in ("miscounted", "refused", "did not run")
        ]
        print_row(family, len(results), counts["exact"] + counts["did not run"], *named)


def _compared(source: Path, parameters: int) -> str:
    try:
        problem = load_request(
            [f"model={source}", "cluster=h100", "framework=transformers"]
        ).problem
        predict(problem, [problem.framework.default_recipe])
    except BadInput:
        return "refused"
    if problem.model.parameters != parameters:
        return "miscounted"
    return "did not run" if problem.model.profiled.failure else "exact"


def small_cases(
    folder: Path, name: str, settings: Sequence[str]
) -> Iterator[tuple[Problem, Recipe]]:
    """Yield a reduced model in each precision, with and without checkpointing and LoRA."""
    config = folder / f"{name}.json"
    config.write_text(json.dumps(reduced({"model_type": name})))
    words = [f"model={config}", "cluster=cpu", "cluster.devices=1", "framework=transformers"]
    for adapter in ("none", "lora"):
        problem = load_request([*words, f"job.adapter={adapter}", *settings]).problem
        for precision, recompute in product(PRECISIONS.values(), ("none", "full")):
            yield problem, Recipe(micro_batch=2, recompute=recompute, fused_norm=False, **precision)


def compare_memory(folder: Path, names: Sequence[str], settings: Sequence[str]) -> None:
    """Print each type's errors, and then the median and the worst of all."""
    print_header("Type", "Median error", "Worst error")
    errors = []
    for name in names or SMALL_TYPES.split():
        own = [
            predict(problem, [recipe])[recipe].peak_bytes / measured_peak_bytes(problem, recipe) - 1
            for problem, recipe in small_cases(folder, name, settings)
        ]
        print_row(name, *_summary(own))
        errors += own
    print_row(f"All {len(errors)} runs", *_summary(errors))


def _summary(errors: Sequence[float]) -> tuple[str, str]:
    return f"{statistics.median(map(abs, errors)):.1%}", f"{max(errors, key=abs):+.1%}"


def time_plans(folder: Path, names: Sequence[str]) -> None:
    """Print the CPU seconds of `autotune plan`, with those of the process that reads the config."""

    def cpu_s(model: object) -> float:
        used = resources_used_by(["plan", f"model={model}", "cluster=h100", "cluster.devices=64"])
        return used.ru_utime + used.ru_stime

    os.environ["AUTOTUNE_CACHE_DIR"] = str(folder / "cache")
    print_header("Model", "New, CPU seconds", "Cached, CPU seconds")
    print_row("the preset llama2-7b", "", f"{cpu_s('llama2-7b'):.1f}")
    for name in names or TIMED_TYPES:
        config = folder / f"{name}.json"
        config.write_text(json.dumps({"model_type": name}))
        print_row(name, f"{cpu_s(config):.1f}", f"{cpu_s(config):.1f}")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("check", choices=("types", "memory", "time"))
    parser.add_argument("types", nargs="*")
    parser.add_argument("--set", nargs="*", default=["job.global_batch=2"], help="for memory")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    os.environ["AUTOTUNE_CACHE_DIR"] = ""
    # A new process for each of hundreds of configs would spend most of its time on imports.
    in_process = mock.patch.object(reader, "ask", lambda request: answer(**json.loads(request)))
    with tempfile.TemporaryDirectory() as folder, in_process:
        if arguments.check == "types":
            count_types(Path(folder), arguments.types)
        elif arguments.check == "memory":
            compare_memory(Path(folder), arguments.types, arguments.set)
        else:
            time_plans(Path(folder), arguments.types)


if __name__ == "__main__":
    main()
