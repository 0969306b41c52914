"""Take two steps with the Hugging Face Trainer, and print each case's peak of live tensor bytes.

`benchmark_sharding.py` runs this in TRL's environment. Its argument is a JSON file of cases.
"""

import os
from functools import partial
from typing import Any

import torch
from metering import (
    QUIET_ARGUMENTS,
    STEPS,
    Case,
    Meter,
    RestartAfterFirstStep,
    count_weights,
    print_peaks,
)
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch.utils.checkpoint import checkpoint
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class Reentrant(torch.nn.Module):
    """This checkpoints a wrapped layer from outside, as the models of Transformers 4 did."""

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: torch.Tensor, **keywords: Any) -> Any:
        return checkpoint(partial(self.layer, **keywords), hidden, use_reentrant=True)


class CheckpointFromOutside(TrainerCallback):
    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        model.enable_input_require_grads()
        model.config.use_cache = False
        layers = model.get_decoder().layers
        for index, layer in enumerate(layers):
            layers[index] = Reentrant(layer)


def model_of(case: Case) -> Any:
    keywords = dict(case["model_keywords"])
    if case["nf4"]:
        keywords["quantization_config"] = BitsAndBytesConfig(**case["nf4"])
    model = AutoModelForCausalLM.from_pretrained(case["folder"], **keywords)
    count_weights(model)
    if case["kbit_upcast"]:
        model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if case["lora"]:
        config = LoraConfig(**case["lora"])
        model = get_peft_model(model, config, autocast_adapter_dtype=case["fp32_adapters"])
    return model


def trainer_of(case: Case) -> Trainer:
    os.environ.update(case["variables"])
    # The arguments come first, so that ZeRO-3 shards the model as it is built.
    arguments = TrainingArguments(f"{case['folder']}/out", **QUIET_ARGUMENTS, **case["arguments"])
    ids = torch.arange(case["seq_len"]) % 100 + 3
    rows = [{"input_ids": ids, "labels": ids}] * (STEPS * case["global_batch"])
    callbacks = [CheckpointFromOutside()] if case["reentrant"] else []
    return Trainer(model=model_of(case), args=arguments, train_dataset=rows, callbacks=callbacks)


def peak_bytes(case: Case) -> int:
    """Return the most that live tensors take in the second step."""
    meter = Meter()
    with meter.watching():
        trainer = trainer_of(case)
        trainer.add_callback(RestartAfterFirstStep(meter))
        trainer.train()
    return meter.peak_bytes


if __name__ == "__main__":
    print_peaks(peak_bytes)
