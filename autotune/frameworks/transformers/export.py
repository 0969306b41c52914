"""Export a run as the Hugging Face Trainer's flags, with files for Accelerate, peft and TRL."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import yaml

from autotune.frameworks.hyperparameters import left_to_the_user
from autotune.frameworks.launch import (
    MASTER_ADDR,
    MASTER_PORT,
    NODE_RANK,
    SCRIPT,
    CommandLine,
    Launch,
    Variant,
    as_json,
    beside_the_script,
    describe_batches,
    flags,
)
from autotune.frameworks.transformers.arguments import IMPORTS_TRL, common_arguments
from autotune.frameworks.transformers.limits import named_adapter_targets
from autotune.frameworks.transformers.merged_config import merging_configs
from autotune.schema.adapters import TARGET_ALIASES
from autotune.schema.formats import computing_format
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.run import Run
from autotune.schema.strategies import GALORE_STEPS_PER_BASIS, galore_rank

ACCELERATE = "accelerate.yaml"
MODEL = "model.json"
PEFT = "peft.json"
QUANTISATION = "nf4.json"
TRL = "trl.yaml"

WRITTEN_FIELDS = (
    *("micro_batch", "offload", "zero", "shard_group", "recompute", "compile"),
    *("optimizer", "optimizer_in_backward", "precision", "scaling", "master_weights", "grad_dtype"),
)
SCRIPT_FIELDS = ("attention_kernel", "fused_norm", "fused_loss")
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
OPTIMIZERS = {
    "adamw": "adamw_torch",
    "adamw8bit": "adamw_torch_8bit",
    "galore": "galore_adamw",
    "galore8bit": "galore_adamw_8bit",
}
MODULES = {ours: theirs for theirs, ours in TARGET_ALIASES.items()}


def export(run: Run) -> Launch:
    """Return the launch, which starts the user's script under `accelerate launch`."""
    problem, recipe = run.problem, run.recipe
    warnings = []
    if recipe.zero and _mixed_precision(recipe) != "no":
        warnings.append(
            "Accelerate's FSDP keeps gradients in fp32, but sums them between ranks in 16 bits."
        )
    return Launch(
        command=_command(problem, recipe),
        example="train.py --output_dir runs/first",
        files=_files(problem, recipe),
        config=ACCELERATE,
        variant=_trl_variant(problem, recipe),
        preparation=merging_configs(TRL),
        changes=list(_changes(problem, recipe)),
        warnings=warnings,
    )


def _command(problem: Problem, recipe: Recipe) -> list[CommandLine]:
    return [*_launcher(problem), [SCRIPT], *flags(_training_arguments(problem, recipe))]


def _left_to_trl(recipe: Recipe) -> Recipe:
    """Return the recipe without the fused loss, since TRL has its own and refuses Liger's."""
    return replace(recipe, fused_loss=False)


def _trl_variant(problem: Problem, recipe: Recipe) -> Variant | None:
    command = _command(problem, _left_to_trl(recipe))
    if command == _command(problem, recipe):
        return None
    return Variant(library="trl", source_pattern=IMPORTS_TRL, command=command, config=ACCELERATE)


def _files(problem: Problem, recipe: Recipe) -> dict[str, str]:
    files = {
        ACCELERATE: yaml.safe_dump(_accelerate(problem, recipe), sort_keys=False),
        MODEL: as_json(_model(problem, recipe)),
        TRL: yaml.safe_dump(_trl(problem, recipe), sort_keys=False),
    }
    if problem.job.adapter == "qlora":
        files[QUANTISATION] = as_json(_nf4(problem, recipe))
    if problem.job.adapter != "none":
        files[PEFT] = as_json(_peft(problem))
    return files


def _changes(problem: Problem, recipe: Recipe) -> Iterator[str]:
    yield "Parse the flags with HfArgumentParser(TrainingArguments)."
    yield f"Give from_pretrained the keywords in {MODEL}, and feed it {describe_batches(problem)}."
    if liger := _liger(recipe):
        yield f"Set their liger_kernel_config, which takes no flag, to {liger}."
    if problem.job.adapter == "qlora":
        yield (
            "Also give it quantization_config=BitsAndBytesConfig, "
            f"with the keywords in {QUANTISATION}."
        )
    if problem.job.adapter != "none":
        yield f"Wrap the model with get_peft_model and a LoraConfig, with the keywords in {PEFT}."
    yield (
        f"A script that uses TRL's parser needs none of that: add --config and the path of {TRL}, "
        "beside any --config of your own."
    )
    yield left_to_the_user(problem.job)
    if problem.job.adapter != "none":
        yield from _adapter_changes(problem)
    if packages := _needed_packages(problem, recipe):
        yield f"Install {', '.join(packages)}."


def _adapter_changes(problem: Problem) -> Iterator[str]:
    yield "Keep or set your own lora_alpha and lora_dropout."
    job = problem.job
    assumed = {"lora_rank": f"a rank of {job.lora_rank}", "lora_targets": "all matrices adapted"}
    for name, words in assumed.items():
        if not job.states(name):
            yield (
                f"The estimate and {PEFT} assume {words}, which {TRL} does not set. "
                f"Export with job.{name}= to state yours."
            )


def _needed_packages(problem: Problem, recipe: Recipe) -> list[str]:
    packages = {
        "liger-kernel": recipe.fused_norm,
        "liger-kernel (TRL does not need it)": recipe.fused_loss and not recipe.fused_norm,
        "torchao": recipe.optimizer == "adamw8bit" or recipe.precision == "fp8",
        "galore-torch": recipe.optimizer.startswith("galore"),
        "bitsandbytes": problem.job.adapter == "qlora" or recipe.optimizer == "galore8bit",
        "flash-attn": problem.job.packing and recipe.attention_kernel == "flash",
    }
    return [name for name, is_needed in packages.items() if is_needed]


def _launcher(problem: Problem) -> list[CommandLine]:
    lines: list[CommandLine] = [
        ["accelerate", "launch", "--config_file", beside_the_script(ACCELERATE)]
    ]
    if problem.cluster.nodes > 1:
        lines += [
            ["--machine_rank", NODE_RANK],
            ["--main_process_ip", MASTER_ADDR],
            ["--main_process_port", MASTER_PORT],
        ]
    return lines


def _mixed_precision(recipe: Recipe) -> str:
    """Return the format that Accelerate computes in on fp32 weights.

    Without master weights the model is loaded in 16 bits, and nothing is mixed.
    """
    return recipe.precision if recipe.master_weights and recipe.precision != "fp32" else "no"


def _distributed_type(problem: Problem, recipe: Recipe) -> str:
    if recipe.zero:
        return "FSDP"
    return "MULTI_GPU" if problem.cluster.devices > 1 else "NO"


def _accelerate(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    cluster = problem.cluster
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": _distributed_type(problem, recipe),
        "num_machines": cluster.nodes,
        "num_processes": cluster.devices,
        "same_network": True,
        "mixed_precision": _mixed_precision(recipe),
    }
    if recipe.precision == "fp8":
        config["fp8_config"] = {"backend": "AO"}
    if recipe.zero:
        is_quantised = problem.job.adapter == "qlora" or recipe.precision == "fp8"
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": recipe.zero == 3,
            "fsdp_offload_params": recipe.steps_on_host,
            "fsdp_activation_checkpointing": recipe.recompute == "full",
            "fsdp_cpu_ram_efficient_loading": not is_quantised,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        }
    if recipe.shard_group and recipe.shard_group < cluster.devices:
        config["parallelism_config"] = {
            "parallelism_config_dp_replicate_size": cluster.devices // recipe.shard_group,
            "parallelism_config_dp_shard_size": recipe.shard_group,
        }
    return config


def _training_arguments(problem: Problem, recipe: Recipe) -> dict[str, object]:
    optimizer = OPTIMIZERS[recipe.optimizer]
    values = common_arguments(
        problem,
        recipe,
        mixed_precision=_mixed_precision(recipe),
        checkpointing=recipe.recompute == "full" and not recipe.zero,
    )
    values |= {
        "torch_compile": str(recipe.compile),
        "use_liger_kernel": str(bool(_liger(recipe))),
        "optim": f"{optimizer}_layerwise" if recipe.optimizer_in_backward else optimizer,
    }
    if recipe.zero:  # or it would keep whole gradients from one micro-batch to the next
        values["accelerator_config"] = json.dumps(
            {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        )
    if recipe.optimizer.startswith("galore"):
        rank = galore_rank(problem.model.hidden, problem.model.hidden)
        values["optim_args"] = f"rank={rank},update_proj_gap={GALORE_STEPS_PER_BASIS}"
        values["optim_target_modules"] = r".*\.(self_attn|attn|mlp)\..*"
    return values


def _liger(recipe: Recipe) -> dict[str, bool] | None:
    """Return the liger_kernel_config, if any kernel is wanted. By default Liger fuses them all."""
    if not (recipe.fused_norm or recipe.fused_loss):
        return None
    return {
        "rms_norm": recipe.fused_norm,
        "fused_linear_cross_entropy": recipe.fused_loss,
        "rope": False,
        "swiglu": False,
        "cross_entropy": False,
    }


def _model(problem: Problem, recipe: Recipe) -> dict[str, str]:
    """Return the keywords of from_pretrained."""
    # Frozen weights need no master copy.
    in_fp32 = recipe.master_weights and problem.job.adapter == "none"
    # Only FlashAttention keeps packed sequences apart without a mask.
    fused = "flash_attention_2" if problem.job.packing else "sdpa"
    return {
        "dtype": DTYPES["fp32" if in_fp32 else computing_format(recipe.precision)],
        "attn_implementation": fused if recipe.attention_kernel == "flash" else "eager",
    }


def _nf4(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    dtype = _model(problem, recipe)["dtype"]
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": dtype,
        "bnb_4bit_quant_storage": dtype if recipe.zero else "uint8",  # FSDP shards only floats
    }


def _peft(problem: Problem) -> dict[str, Any]:
    job = problem.job
    modules = [MODULES[name] for name in named_adapter_targets(problem)]
    return {
        "task_type": "CAUSAL_LM",
        "r": job.lora_rank,
        "use_dora": job.adapter == "dora",
        "target_modules": modules or "all-linear",
    }


def _trl(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    job = problem.job
    config = {**_model(problem, recipe), "max_length": job.seq_len, "packing": job.packing}
    if liger := _liger(_left_to_trl(recipe)):
        config["liger_kernel_config"] = liger
    if job.adapter != "none":
        peft = _peft(problem)
        config |= {"use_peft": True, "use_dora": peft["use_dora"]}
        if job.states("lora_rank"):
            config["lora_r"] = peft["r"]
        if job.states("lora_targets"):
            config["lora_target_modules"] = peft["target_modules"]
    if job.adapter == "qlora":
        nf4 = _nf4(problem, recipe)
        config |= {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": nf4["bnb_4bit_quant_type"],
            "bnb_4bit_quant_storage": nf4["bnb_4bit_quant_storage"],
            "use_bnb_nested_quant": True,
        }
    return config
