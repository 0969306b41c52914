"""The Trainer takes these flags for a run, whether Accelerate or DeepSpeed shards it."""

from autotune.frameworks.hyperparameters import stated_values
from autotune.frameworks.launch import Launch, steps_of
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

HYPERPARAMETER_FLAGS = {
    "learning_rate": "learning_rate",
    "adam_eps": "adam_epsilon",
    "grad_clip": "max_grad_norm",
    "seed": "seed",
}
IMPORTS_TRL = r"(from|import) trl\b"
KBIT_UPCAST = "Call PEFT's prepare_model_for_kbit_training on the model before it gets its adapter."


def common_arguments(
    problem: Problem, recipe: Recipe, *, mixed_precision: str, checkpointing: bool
) -> dict[str, object]:
    """Return the flags for the batch, the precision, checkpointing and what the user stated."""
    # TRL's defaults differ from the Trainer's, so a switch is stated even when it is off.
    return {
        "per_device_train_batch_size": recipe.micro_batch,
        "gradient_accumulation_steps": problem.accumulation_steps(recipe),
        "max_steps": steps_of(problem),
        **stated_values(problem.job, HYPERPARAMETER_FLAGS),
        "bf16": str(mixed_precision == "bf16"),
        "fp16": str(mixed_precision == "fp16"),
        "gradient_checkpointing": str(checkpointing),
        **_job_arguments(problem),
    }


def _job_arguments(problem: Problem) -> dict[str, object]:
    arguments: dict[str, object] = {}
    # The Trainer refuses the flag on a device without TF32, where the estimate has none either.
    if (problem.tf32 or problem.job.tf32 is False) and problem.cluster.tf32_tflops:
        arguments["tf32"] = str(problem.tf32)
    if problem.job.group_by_length:
        arguments["train_sampling_strategy"] = "group_by_length"
    return arguments


def logging_every_step(launch: Launch) -> Launch:
    """Return the launch with a loss logged for every step, which marks the training's bar."""
    return launch.with_flags({"logging_steps": 1})
