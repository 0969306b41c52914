"""Export a run as DeepSpeed's JSON. The script owns the model, so changes to that are listed."""

from collections.abc import Iterator

from autotune.frameworks.deepspeed.config import (
    CPU_ENVIRONMENT,
    TRAINER_CONFIG,
    deepspeed_config,
    trainer_config,
)
from autotune.frameworks.deepspeed.quantisation import QUANTISER_BUILD
from autotune.frameworks.deepspeed.trainer import trainer_variant
from autotune.frameworks.hyperparameters import left_to_the_user
from autotune.frameworks.launch import (
    SCRIPT,
    Launch,
    as_json,
    beside_the_script,
    describe_batches,
    steps_of,
    torchrun,
)
from autotune.frameworks.transformers.arguments import KBIT_UPCAST
from autotune.schema.attention_kernels import PACKAGES
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.run import Run

CONFIG = "ds_config.json"
WRITTEN_FIELDS = (
    "micro_batch",
    "sharding_backend",
    "offload",
    "offload_share",
    "zero",
    "secondary_shard_group",
    "dp_overlap",
    "precision",
    "grad_dtype",
    "collective_dtype",
)
SCRIPT_FIELDS = (
    *("tp", "cp", "pp", "ep", "tp_overlap", "recompute", "recompute_share"),
    *("attention_kernel", "fused_norm", "fused_loss", "loss_kernel", "expert_kernel"),
    "sharded_loading",
)
# The script sets these fields. Megatron-DeepSpeed has flags for them.
LAYOUT_FLAGS = {
    "tp": "--tensor-model-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "cp": "--ds-sequence-parallel-size",
    "ep": "--moe-expert-parallel-size",
}
ATTENTION_CALLS = {
    "flash2": "flash_attn.flash_attn_func",
    "flash3": "flash_attn_interface.flash_attn_func",
    "flash4": "flash_attn.cute.flash_attn_func",
    "cudnn": "torch's SDPA, inside torch.nn.attention.sdpa_kernel(SDPBackend.CUDNN_ATTENTION)",
    "flex": "torch.compile(torch.nn.attention.flex_attention.flex_attention)",
}
LOSS_KERNELS = {
    "fp32": "with torch's kernel, on logits that are cast to fp32",
    "bf16": "with torch's kernel, on the logits as they are",
    "in_place": "in place on the logits, as Liger's or Megatron's kernel does",
    "chunked": "on a chunk of the logits at a time, as Liger's fused linear kernel does",
}


def export(run: Run) -> Launch:
    """Return the launch, with one config for the user's own loop and one for the Trainer."""
    problem, recipe = run.problem, run.recipe
    config, variant = deepspeed_config(problem, recipe), trainer_variant(problem, recipe)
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


def _training_changes(problem: Problem, recipe: Recipe) -> Iterator[str]:
    """Yield what the user must do in their training loop."""
    yield left_to_the_user(problem.job)
    yield "Parse the flags with deepspeed.add_config_arguments, and give deepspeed.initialize them."
    optimizer = "DeepSpeedCPUAdam" if recipe.steps_on_host else "AdamW"
    yield f"Give it your own {optimizer} too, or put all its settings under optimizer in {CONFIG}."
    yield f"Feed it {describe_batches(problem)}, {recipe.micro_batch} at a time."
    if recipe.collective_dtype:
        yield QUANTISER_BUILD
    if problem.job.group_by_length:
        yield "Put sequences of like length into each batch."
    if problem.tf32:
        yield 'Turn TF32 on with torch.set_float32_matmul_precision("high").'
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
    if recipe.zero == 3 and recipe.sharded_loading:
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
    if recipe.attention_kernel in ATTENTION_CALLS:
        yield f"Compute attention with {ATTENTION_CALLS[recipe.attention_kernel]}."
    if package := PACKAGES.get(recipe.attention_kernel):
        yield f"Install {package.name}, with {package.how_to_install}."
    if recipe.loss_kernel:
        yield f"Compute the cross-entropy {LOSS_KERNELS[recipe.loss_kernel]}."
    if recipe.expert_kernel == "loop":
        yield "Run the experts one at a time, as DeepSpeed's MoE layer does."
    if job.adapter != "none":
        targets = ", ".join(job.lora_targets) or "all matrices"
        yield (
            f"Apply {job.adapter} of rank {job.lora_rank} to {targets}; "
            "`--to transformers` writes peft's settings."
        )
    if problem.kbit_upcast:
        yield KBIT_UPCAST


def _fused_kernels(recipe: Recipe) -> list[str]:
    kernels = {
        "attention": recipe.attention_kernel == "flash",
        "norm": recipe.fused_norm,
        "linear cross-entropy": recipe.fused_loss and recipe.loss_kernel is None,
    }
    return [name for name, is_fused in kernels.items() if is_fused]
