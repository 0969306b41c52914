"""Measure real CPU steps of the Hugging Face Trainer, with none of the trials' own code."""

import re
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import PrinterCallback, Trainer, TrainingArguments

from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.trainers.memory import LiveTensorBytes
from autotune.trainers.profiling.building import build
from autotune.trainers.profiling.layers import find_layers, linears_of

STEPS = 2  # the optimizer's state is there from the second
MLP_PATHS = re.compile(r"mlp|feed_forward|moe|expert|router|(up|down)_proj")


def measured_peak_bytes(problem: Problem, recipe: Recipe) -> int:
    """Return the peak of the live tensors while one process trains the problem's model."""
    job, profile = problem.job, problem.model.profiled
    in_bf16 = recipe.precision == "bf16"
    is_mixed = in_bf16 and recipe.master_weights
    has_16_bit_weights = in_bf16 and (job.adapter != "none" or not is_mixed)
    dtype = torch.bfloat16 if has_16_bit_weights else torch.float32
    rows = _rows(problem, dtype)
    meter = LiveTensorBytes(limit_bytes=2**40)
    with meter.watching(), tempfile.TemporaryDirectory() as folder:
        model = build(profile.config, profile.architecture, dtype=dtype)
        if job.adapter != "none":
            adapter = LoraConfig(r=job.lora_rank, target_modules=_adapted_modules(model, problem))
            model = get_peft_model(model, adapter, autocast_adapter_dtype=recipe.master_weights)
        arguments = TrainingArguments(
            output_dir=folder,
            use_cpu=True,
            bf16=is_mixed,
            max_steps=STEPS,
            per_device_train_batch_size=recipe.micro_batch,
            gradient_accumulation_steps=problem.accumulation_steps(recipe),
            gradient_checkpointing=recipe.recompute == "full",
            optim="adamw_torch",
            remove_unused_columns=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(model=model, args=arguments, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        meter.peak_bytes = 0  # building the model is no step
        trainer.train()
    return meter.peak_bytes


def _adapted_modules(model: torch.nn.Module, problem: Problem) -> list[str]:
    """Return the linear layers inside the layers, or in an MoE model those outside its MLPs."""
    layers, towers = find_layers(model, problem.model.kind)
    layers += [layer for tower in towers if tower.reads == "source" for layer in tower.layers]
    paths = [
        f"{path}.{linear}"
        for path, module in model.named_modules()
        if module in layers
        for linear in linears_of(module)
        if linear != "mixer.out_proj"  # PEFT refuses it, since Mamba's kernel reads its weight
    ]
    if problem.model.experts:
        return [path for path in paths if not MLP_PATHS.search(path)]
    return paths


def _rows(problem: Problem, dtype: torch.dtype) -> list[dict]:
    job, model = problem.job, problem.model
    count = STEPS * job.global_batch
    if model.kind == "vision":
        size = model.profiled.config["image_size"]
        return [{"pixel_values": torch.rand(3, size, size, dtype=dtype), "labels": 0}] * count
    # The special tokens lie at either end of a vocabulary.
    ids = torch.randint(model.vocab // 4, model.vocab // 2, (job.seq_len,))
    row = {"input_ids": ids, "labels": ids}
    return [row | {"decoder_input_ids": ids} if model.kind == "encoder_decoder" else row] * count
