"""Export a run as DeepSpeed's JSON. The script owns the model, so changes to that are listed."""

from collections.abc import Iterator
from typing import Any

from autotune.frameworks.deepspeed.trainer import TRAINER_CONFIG, trainer_config, trainer_variant
from autotune.frameworks.hyperparameters import left_to_the_user, stated_values
from autotune.frameworks.launch import (
    SCRIPT,
    Launch,
    as_json,
    beside_the_script,
    describe_batches,
    steps_of,
    torchrun,
)
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.run import Run

CONFIG = "ds_config.json"
CPU_ENVIRONMENT = {"DS_ACCELERATOR": "cpu"}
WRITTEN_FIELDS = (
    "micro_batch",
    "offload",
    "zero",
    "secondary_shard_group",
    "precision",
    "grad_dtype",
)
SCRIPT_FIELDS = (
    *("tp", "cp", "pp", "ep", "tp_overlap", "recompute", "recompute_share"),
    *("attention_kernel", "fused_norm", "fused_loss"),
)
# The script sets these fields. Megatron-DeepSpeed has flags for them.
LAYOUT_FLAGS = {
    "tp": "--tensor-model-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "cp": "--ds-sequence-parallel-size",
    "ep": "--moe-expert-parallel-size",
}


def export(run: Run) -> Launch:
    """Return the launch, with one config for the user's own loop and one for the Trainer."""
    problem, recipe = run.problem, run.recipe
    config, variant = _config(problem, recipe), trainer_variant(problem, recipe)
    files = {CONFIG: as_json(config)}
    if not variant.refusal:
        files[TRAINER_CONFIG] = as_json(trainer_config(config))
    for_the_trainer = variant.refusal or (
        "A script that uses the Hugging Face Trainer need only parse its TrainingArguments from "
        f"the flags: it gets {TRAINER_CONFIG}, the batch, the precision and checkpointing."
    )
    return Launch(
        command=[
            *torchrun(problem.cluster),
            [SCRIPT, "--deepspeed", "--deepspeed_config", beside_the_script(CONFIG)],
        ],
        example="train.py",
        files=files,
        variant=variant,
        config=CONFIG,
        environment=dict(CPU_ENVIRONMENT) if problem.cluster.platform == "cpu" else {},
        changes=[
            *_training_changes(problem, recipe),
            *_model_changes(problem, recipe),
            for_the_trainer,
        ],
    )


def _config(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    job = problem.job
    config = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": recipe.micro_batch,
        "gradient_accumulation_steps": problem.accumulation_steps(recipe),
        **stated_values(job, {"grad_clip": "gradient_clipping"}),
        "bf16": {"enabled": recipe.precision == "bf16"},
        "fp16": {"enabled": recipe.precision == "fp16"},
        "data_types": {"grad_accum_dtype": recipe.grad_dtype},
        "communication_data_type": recipe.grad_dtype,
        "zero_optimization": _zero(problem, recipe),
    }
    # Unasked, a section would put DeepSpeed's learning rate in the place of the user's.
    if adamw := stated_values(job, {"learning_rate": "lr", "adam_eps": "eps"}):
        config["optimizer"] = adamw_section(adamw, on_a_cpu=problem.cluster.platform == "cpu")
    if "activations" in offloaded(recipe.offload):
        config["activation_checkpointing"] = {
            "partition_activations": True,
            "cpu_checkpointing": True,
        }
    return config


def adamw_section(settings: dict[str, object], *, on_a_cpu: bool) -> dict[str, Any]:
    """Return a config's optimizer. DeepSpeed has its own defaults for the settings not given."""
    if on_a_cpu:  # its own AdamW would be compiled first
        settings = settings | {"torch_adam": True}
    return {"type": "AdamW", "params": settings}


def _zero(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    parts = offloaded(recipe.offload)
    zero: dict[str, Any] = {"stage": recipe.zero, "overlap_comm": problem.cluster.platform != "cpu"}
    if recipe.secondary_shard_group:
        zero["zero_hpz_partition_size"] = recipe.secondary_shard_group
    if "disk" in parts:
        destination = {"device": "nvme", "nvme_path": problem.cluster.disk_path or "/tmp"}
    else:
        destination = {"device": "cpu"}
    for part, key in (("optimizer", "offload_optimizer"), ("parameters", "offload_param")):
        if part in parts:
            zero[key] = destination | {"pin_memory": True}
    return zero


def _training_changes(problem: Problem, recipe: Recipe) -> Iterator[str]:
    """Yield what the user must do in their training loop."""
    yield left_to_the_user(problem.job)
    yield "Parse the flags with deepspeed.add_config_arguments, and give deepspeed.initialize them."
    optimizer = "DeepSpeedCPUAdam" if recipe.steps_on_host else "AdamW"
    yield f"Give it your own {optimizer} too, or put all its settings under optimizer in {CONFIG}."
    yield f"Feed it {describe_batches(problem)}, {recipe.micro_batch} at a time."
    if steps := steps_of(problem):
        yield f"Train for {steps} steps."
    if problem.job.states("seed"):
        yield f"Seed it with {problem.job.seed}."


def _model_changes(problem: Problem, recipe: Recipe) -> Iterator[str]:
    """Yield what the user must do where they build their model."""
    job, parts = problem.job, offloaded(recipe.offload)
    for field, flag in LAYOUT_FLAGS.items():
        degree = getattr(recipe, field)
        if degree > 1:
            yield (
                f"Build the model with {field}={degree}. "
                f"In Megatron-DeepSpeed that is {flag} {degree}."
            )
    if recipe.tp * recipe.cp > 1:
        yield (
            "Give deepspeed.initialize your process groups as mpu, "
            "or it takes every rank for a data-parallel one."
        )
    if recipe.zero == 3:
        yield "Build the model inside deepspeed.zero.Init, so that no rank ever holds all of it."
    if recipe.recompute == "full":
        share = recipe.recompute_share
        layers = "every layer" if share == 1 else f"{share:.0%} of the layers"
        yield f"Run {layers} through deepspeed.checkpointing.checkpoint."
    if "activations" in parts:
        yield (
            "Call deepspeed.checkpointing.configure with the config, or it offloads no activations."
        )
    if "disk" in parts and not problem.cluster.disk_path:
        yield f"Point nvme_path in {CONFIG} at the disk, or export with cluster.disk_path."
    if kernels := _fused_kernels(recipe):
        yield f"Use fused kernels for: {', '.join(kernels)}."
    if job.adapter != "none":
        targets = ", ".join(job.lora_targets) or "all matrices"
        yield (
            f"Apply {job.adapter} of rank {job.lora_rank} to {targets}; "
            "`--to transformers` writes peft's settings."
        )


def _fused_kernels(recipe: Recipe) -> list[str]:
    kernels = {
        "attention": recipe.attention_kernel == "flash",
        "norm": recipe.fused_norm,
        "linear cross-entropy": recipe.fused_loss,
    }
    return [name for name, is_fused in kernels.items() if is_fused]
