"""These are the settings that make the Trainer run a recipe. The export and trials share them."""

import json
from dataclasses import replace
from typing import Any

from autotune.frameworks.transformers.accelerate import mixed_precision
from autotune.frameworks.transformers.adapters import modules_of, named_targets
from autotune.frameworks.transformers.arguments import common_arguments
from autotune.frameworks.transformers.attention import implementation_of
from autotune.frameworks.transformers.libraries import is_deepspeed, uses_fsdp
from autotune.frameworks.transformers.settings import FUSED_ADAMW, UNFUSED_ADAMW
from autotune.schema.formats import computing_format
from autotune.schema.job import Job
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.strategies import GALORE_STEPS_PER_BASIS, galore_rank
from autotune.workload.blocks.experts import EXPERTS_PATH

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
OPTIMIZERS = {
    "adamw": UNFUSED_ADAMW,
    "adamw8bit": "adamw_torch_8bit",
    "galore": "galore_adamw",
    "galore8bit": "galore_adamw_8bit",
}
EXPERT_PARAMETERS = ("experts.gate_up_proj", "experts.down_proj")


def left_to_trl(recipe: Recipe) -> Recipe:
    """Return the recipe without the fused loss, since TRL has its own and refuses Liger's."""
    return replace(recipe, fused_loss=False, loss_kernel=None)


def training_arguments(problem: Problem, recipe: Recipe) -> dict[str, object]:
    """Return the values of the Trainer's flags."""
    optimizer = OPTIMIZERS[recipe.optimizer]
    if optimizer == UNFUSED_ADAMW and problem.framework.fused_optimizer:
        optimizer = FUSED_ADAMW
    values = common_arguments(
        problem,
        recipe,
        mixed_precision=mixed_precision(recipe),
        checkpointing=recipe.recompute == "full" and not uses_fsdp(problem, recipe),
    )
    values |= {
        "torch_compile": str(recipe.compile),
        "use_liger_kernel": str(bool(liger_config(recipe))),
        "optim": f"{optimizer}_layerwise" if recipe.optimizer_in_backward else optimizer,
    }
    if uses_fsdp(problem, recipe) and recipe.sync_each_batch:
        values["accelerator_config"] = json.dumps(
            {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        )
    if recipe.optimizer.startswith("galore"):
        rank = galore_rank(problem.model.hidden, problem.model.hidden)
        values["optim_args"] = f"rank={rank},update_proj_gap={GALORE_STEPS_PER_BASIS}"
        values["optim_target_modules"] = r".*\.(self_attn|attn|mlp)\..*"
    return values


def liger_config(recipe: Recipe) -> dict[str, bool] | None:
    """Return the liger_kernel_config, if any kernel is wanted. By default Liger fuses them all."""
    is_in_place = recipe.loss_kernel == "in_place"
    kernels = {
        "rms_norm": recipe.fused_norm,
        "fused_linear_cross_entropy": recipe.fused_loss and not is_in_place,
        "rope": False,
        "swiglu": False,
        "cross_entropy": is_in_place,
    }
    return kernels if any(kernels.values()) else None


def model_keywords(problem: Problem, recipe: Recipe) -> dict[str, str]:
    """Return the keywords of from_pretrained."""
    # Frozen weights need no master copy, and DeepSpeed makes its own.
    in_fp32 = problem.fp32_frozen_weights or (
        recipe.master_weights
        and problem.job.adapter == "none"
        and not is_deepspeed(problem, recipe.sharding_backend)
    )
    attention = implementation_of(recipe.attention_kernel, is_packed=problem.job.packing)
    return {
        "dtype": DTYPES["fp32" if in_fp32 else computing_format(recipe.precision)],
        "attn_implementation": attention,
        **expert_keywords(recipe),
    }


def expert_keywords(recipe: Recipe) -> dict[str, str]:
    """Return the keyword of from_pretrained that loops over the experts, if they are to loop."""
    return {"experts_implementation": "eager"} if recipe.expert_kernel == "loop" else {}


def nf4_config(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    """Return the keywords of QLoRA's BitsAndBytesConfig."""
    dtype = model_keywords(problem, recipe)["dtype"]
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": dtype,
        "bnb_4bit_quant_storage": dtype if recipe.zero else "uint8",  # FSDP shards only floats
    }


def trl_task_settings(job: Job) -> dict[str, Any] | None:
    """Return the settings of TRL's trainer for the job's task, or None if TRL has no trainer."""
    if job.task == "grpo":
        return _grpo_settings(job)
    by_task: dict[str, dict[str, Any]] = {
        "lm": {"max_length": job.seq_len, "packing": job.packing},
        "dpo": {"max_length": job.seq_len, "precompute_ref_log_probs": job.precompute_reference},
        "reward": {"max_length": job.seq_len},
    }
    return by_task.get(job.task)


def _grpo_settings(job: Job) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "max_completion_length": job.seq_len - max(1, job.prompt_len),
        "beta": job.kl_beta,
        "use_vllm": job.vllm_share is not None,
    }
    if job.vllm_share:
        settings |= {"vllm_mode": "colocate", "vllm_gpu_memory_utilization": job.vllm_share}
        if job.vllm_tp > 1:
            settings["vllm_tensor_parallel_size"] = job.vllm_tp
    elif job.vllm_share == 0:
        settings["vllm_mode"] = "server"
    return settings


def peft_config(problem: Problem) -> dict[str, Any]:
    """Return the keywords of the adapter's LoraConfig."""
    job = problem.job
    names = named_targets(problem)
    modules = [module for name in names for module in modules_of(problem.model, name)]
    config = {
        "task_type": _peft_task(problem),
        "r": job.lora_rank,
        "use_dora": job.adapter == "dora",
        "target_modules": list(dict.fromkeys(modules)) if names else "all-linear",
    }
    if problem.model.kind == "vision":  # SEQ_CLS does this for a classifier of text
        config["modules_to_save"] = ["classifier"]
    if EXPERTS_PATH in names:
        config["target_parameters"] = list(EXPERT_PARAMETERS)
    return config


def _peft_task(problem: Problem) -> str | None:
    """Return PEFT's name for the task. It has none for masked text or for images."""
    task, kind = problem.job.task, problem.model.kind
    if task in ("classify", "reward"):
        return None if kind == "vision" else "SEQ_CLS"
    return {"decoder": "CAUSAL_LM", "encoder_decoder": "SEQ_2_SEQ_LM"}.get(kind)
