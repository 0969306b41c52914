"""Export a run as the Hugging Face Trainer's flags, with the files of its libraries."""

from collections.abc import Iterator
from typing import Any

import yaml

from autotune.frameworks.deepspeed.config import (
    CPU_ENVIRONMENT,
    TRAINER_CONFIG,
    deepspeed_config,
    trainer_config,
)
from autotune.frameworks.deepspeed.quantisation import QUANTISER_BUILD
from autotune.frameworks.hyperparameters import left_to_the_user
from autotune.frameworks.kernel_package import kernel_installation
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
    torchrun,
)
from autotune.frameworks.transformers.accelerate import accelerate_config, mixed_precision
from autotune.frameworks.transformers.arguments import IMPORTS_TRL, KBIT_UPCAST
from autotune.frameworks.transformers.attention import CUDNN_IN_THE_SCRIPT
from autotune.frameworks.transformers.configs import (
    expert_keywords,
    left_to_trl,
    liger_config,
    model_keywords,
    nf4_config,
    peft_config,
    training_arguments,
    trl_task_settings,
)
from autotune.frameworks.transformers.libraries import is_deepspeed, uses_fsdp
from autotune.frameworks.transformers.merged_config import merging_configs
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.run import Run

ACCELERATE = "accelerate.yaml"
MODEL = "model.json"
PEFT = "peft.json"
QUANTISATION = "nf4.json"
TRL = "trl.yaml"

WRITTEN_FIELDS = (
    *("micro_batch", "sharding_backend", "offload", "zero", "shard_group", "sync_each_batch"),
    *("sharded_loading", "dp_overlap", "recompute", "compile", "optimizer"),
    *("optimizer_in_backward", "precision", "scaling", "master_weights", "grad_dtype"),
    *("offload_share", "collective_dtype"),
)
SCRIPT_FIELDS = ("expert_kernel", "attention_kernel", "fused_norm", "loss_kernel", "fused_loss")


def export(run: Run) -> Launch:
    """Return the launch, which starts the user's script under Accelerate or DeepSpeed."""
    problem, recipe = run.problem, run.recipe
    warnings = []
    is_on_a_cpu = problem.cluster.platform == "cpu"
    has_deepspeed = is_deepspeed(problem, recipe.sharding_backend)
    if uses_fsdp(problem, recipe) and mixed_precision(recipe) != "no":
        warnings.append(
            "Accelerate's FSDP keeps gradients in fp32, but sums them between ranks in 16 bits."
        )
    return Launch(
        command=_command(problem, recipe),
        example="train.py --output_dir runs/first",
        files=_files(problem, recipe),
        config=_config_name(problem, recipe),
        environment=dict(CPU_ENVIRONMENT) if has_deepspeed and is_on_a_cpu else {},
        variant=_trl_variant(problem, recipe),
        preparation=merging_configs(TRL) if trl_task_settings(problem.job) else "",
        changes=list(_changes(problem, recipe)),
        warnings=warnings,
    )


def _config_name(problem: Problem, recipe: Recipe) -> str:
    return TRAINER_CONFIG if is_deepspeed(problem, recipe.sharding_backend) else ACCELERATE


def _command(problem: Problem, recipe: Recipe) -> list[CommandLine]:
    arguments = flags(training_arguments(problem, recipe))
    if is_deepspeed(problem, recipe.sharding_backend):
        script = [SCRIPT, "--deepspeed", beside_the_script(TRAINER_CONFIG)]
        return [*torchrun(problem.cluster), script, *arguments]
    return [*_launcher(problem), [SCRIPT], *arguments]


def _trl_variant(problem: Problem, recipe: Recipe) -> Variant | None:
    command = _command(problem, left_to_trl(recipe))
    if command == _command(problem, recipe):
        return None
    return Variant(
        library="trl",
        source_pattern=IMPORTS_TRL,
        command=command,
        config=_config_name(problem, recipe),
    )


def _files(problem: Problem, recipe: Recipe) -> dict[str, str]:
    if is_deepspeed(problem, recipe.sharding_backend):
        config = as_json(trainer_config(deepspeed_config(problem, recipe)))
    else:
        config = yaml.safe_dump(accelerate_config(problem, recipe), sort_keys=False)
    files = {_config_name(problem, recipe): config, MODEL: as_json(model_keywords(problem, recipe))}
    if trl_task_settings(problem.job):
        files[TRL] = yaml.safe_dump(_trl(problem, recipe), sort_keys=False)
    if problem.job.adapter == "qlora":
        files[QUANTISATION] = as_json(nf4_config(problem, recipe))
    if problem.job.adapter != "none":
        files[PEFT] = as_json(peft_config(problem))
    return files


def _changes(problem: Problem, recipe: Recipe) -> Iterator[str]:
    yield "Parse the flags with HfArgumentParser(TrainingArguments)."
    if recipe.zero == 3 and is_deepspeed(problem, recipe.sharding_backend):
        yield "Do that before you load the model, or every device loads all of it."
    yield f"Give from_pretrained the keywords in {MODEL}, and feed it {describe_batches(problem)}."
    if liger := liger_config(recipe):
        yield f"Set their liger_kernel_config, which takes no flag, to {liger}."
    if problem.job.adapter == "qlora":
        yield (
            "Also give it quantization_config=BitsAndBytesConfig, "
            f"with the keywords in {QUANTISATION}."
        )
    if problem.job.adapter != "none":
        yield f"Wrap the model with get_peft_model and a LoraConfig, with the keywords in {PEFT}."
    if trl_task_settings(problem.job):
        yield (
            f"A script that uses TRL's parser needs none of that: add --config and the path of "
            f"{TRL}, beside any --config of your own."
        )
    if recipe.attention_kernel == "cudnn":
        yield CUDNN_IN_THE_SCRIPT
    if recipe.collective_dtype:
        yield QUANTISER_BUILD
    if problem.kbit_upcast:
        yield KBIT_UPCAST
    yield left_to_the_user(problem.job)
    if problem.job.adapter != "none":
        yield from _adapter_changes(problem)
    if packages := _needed_packages(problem, recipe):
        yield f"Install {', '.join(packages)}."
    yield from kernel_installation(problem, recipe)


def _adapter_changes(problem: Problem) -> Iterator[str]:
    yield "Keep or set your own lora_alpha and lora_dropout."
    job = problem.job
    assumed = {"lora_rank": f"a rank of {job.lora_rank}", "lora_targets": "all matrices adapted"}
    for name, words in assumed.items():
        if not job.states(name):
            unset = f", which {TRL} does not set" if trl_task_settings(job) else ""
            yield (
                f"The estimate and {PEFT} assume {words}{unset}. "
                f"Export with job.{name}= to state yours."
            )


def _needed_packages(problem: Problem, recipe: Recipe) -> list[str]:
    packages = {
        "liger-kernel": recipe.fused_norm,
        "liger-kernel (TRL does not need it)": liger_config(recipe) and not recipe.fused_norm,
        "deepspeed": is_deepspeed(problem, recipe.sharding_backend),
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


def _trl(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    job = problem.job
    config = {**model_keywords(problem, recipe), **(trl_task_settings(job) or {})}
    if experts := expert_keywords(recipe):  # TRL has no argument of that name.
        config = {key: config[key] for key in config if key not in experts}
        config["model_init_kwargs"] = experts
    if liger := liger_config(left_to_trl(recipe)):
        config["liger_kernel_config"] = liger
    if job.adapter != "none":
        peft = peft_config(problem)
        config |= {"use_peft": True, "use_dora": peft["use_dora"]}
        if job.task == "reward":
            config["lora_task_type"] = peft["task_type"]
        if job.states("lora_rank"):
            config["lora_r"] = peft["r"]
        if job.states("lora_targets"):
            config["lora_target_modules"] = peft["target_modules"]
        if "target_parameters" in peft:
            config["lora_target_parameters"] = peft["target_parameters"]
    if job.adapter == "qlora":
        nf4 = nf4_config(problem, recipe)
        config |= {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": nf4["bnb_4bit_quant_type"],
            "bnb_4bit_quant_storage": nf4["bnb_4bit_quant_storage"],
            "use_bnb_nested_quant": True,
        }
    return config
