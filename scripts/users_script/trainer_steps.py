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
from transformers.integrations.deepspeed import unset_hf_deepspeed_config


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


class LeaveOutOffloaded(TrainerCallback):
    """After the first step, this takes the state that DeepSpeed has offloaded off the meter."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def on_step_end(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        if state.global_step == 1:
            self._meter.leave_out(offloaded_tensors(optimizer.optimizer))


def offloaded_tensors(zero: Any) -> list[torch.Tensor]:
    """Return what a ZeRO optimizer keeps on the host under `offload_optimizer`."""
    if hasattr(zero, "fp32_partitioned_groups_flat"):  # ZeRO-3
        masters, others = zero.fp32_partitioned_groups_flat, [zero.grad_partitions_flat_buffer]
    else:
        masters = zero.single_partition_of_fp32_groups
        others = [zero.temp_grad_buffer_for_cpu_offload]
        others += zero.param_buffer_of_bit16_for_cpu_offload_groups
        others += [buffer for buffer in zero.accumulated_grads_in_cpu if buffer is not None]
    moments = [moment for state in zero.optimizer.state.values() for moment in state.values()]
    return [*masters, *(master.grad for master in masters), *moments, *others]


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
    # ZeRO-3 shards a model as it is built, but only if the arguments exist by then.
    unset_hf_deepspeed_config()
    whole_model = None if case["sharded_loading"] else model_of(case)
    arguments = TrainingArguments(f"{case['folder']}/out", **QUIET_ARGUMENTS, **case["arguments"])
    model = whole_model or model_of(case)
    ids = torch.arange(case["seq_len"]) % 100 + 3
    rows = [{"input_ids": ids, "labels": ids}] * (STEPS * case["global_batch"])
    callbacks = [CheckpointFromOutside()] if case["reentrant"] else []
    return Trainer(model=model, args=arguments, train_dataset=rows, callbacks=callbacks)


def peak_bytes(case: Case) -> int:
    """Return the most that live tensors take in the second step, or since a whole model loaded."""
    meter = Meter()
    with meter.watching():
        trainer = trainer_of(case)
        if case["offloads"]:
            trainer.add_callback(LeaveOutOffloaded(meter))
        if case["sharded_loading"]:
            trainer.add_callback(RestartAfterFirstStep(meter))
        trainer.train()
    return meter.peak_bytes


if __name__ == "__main__":
    print_peaks(peak_bytes)
