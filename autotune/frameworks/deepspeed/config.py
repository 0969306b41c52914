"""Write DeepSpeed's JSON config, for the user's own loop or for the Hugging Face Trainer."""

from typing import Any

from autotune.frameworks.deepspeed.quantisation import QUANTISED_KEYS, quantiser_input
from autotune.frameworks.deepspeed.sizes import written_sizes
from autotune.frameworks.hyperparameters import stated_values
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

CPU_ENVIRONMENT = {"DS_ACCELERATOR": "cpu"}
TRAINER_CONFIG = "ds_trainer.json"


def deepspeed_config(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    """Return the config for a loop that calls deepspeed.initialize itself."""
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
    if recipe.collective_dtype:
        config |= quantiser_input(problem)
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
    zero: dict[str, Any] = {
        "stage": recipe.zero,
        "overlap_comm": recipe.dp_overlap and problem.cluster.platform != "cpu",
        **written_sizes(problem),
    }
    if recipe.secondary_shard_group:
        zero["zero_hpz_partition_size"] = recipe.secondary_shard_group
    if recipe.collective_dtype:
        zero |= dict.fromkeys(QUANTISED_KEYS, True)
    if "disk" in parts:
        destination = {"device": "nvme", "nvme_path": problem.cluster.disk_path or "/tmp"}
    else:
        destination = {"device": "cpu"}
    for part, key in (("optimizer", "offload_optimizer"), ("parameters", "offload_param")):
        if part in parts:
            zero[key] = destination | {"pin_memory": True}
    if recipe.offload_share < 1:
        zero["offload_optimizer"]["ratio"] = recipe.offload_share
    return zero


def trainer_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a DeepSpeed config with the optimizer and the clipping left to the Trainer."""
    kept = {key: value for key, value in config.items() if key != "optimizer"}
    zero = config["zero_optimization"]
    if zero["stage"] == 3:  # or save_model would write no weights
        zero = zero | {"stage3_gather_16bit_weights_on_model_save": True}
    return kept | {"gradient_clipping": "auto", "zero_optimization": zero}
