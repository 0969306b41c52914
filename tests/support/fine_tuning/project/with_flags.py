"""A script that parses its arguments. QUIRK chooses a way in which it may misbehave."""

import os

import torch
from common import NoteSettings, collator, rows
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

QUIRK = os.environ.get("QUIRK")


class QuirkyTrainer(Trainer):
    def get_train_dataloader(self):
        if QUIRK != "own loader":
            return super().get_train_dataloader()
        return torch.utils.data.DataLoader(rows, batch_size=1, collate_fn=collator)

    def compute_loss(self, model, inputs, *args, **kwargs):
        examples, length = inputs["input_ids"].shape
        if QUIRK == "small device" and examples * length > 600:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        return loss * examples if QUIRK == "summed loss" else loss


if os.environ.get("ON_A_CPU"):
    import sharding_on_a_cpu  # noqa: F401

[arguments] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
if QUIRK == "other architecture":
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom", vocab_size=512, **sizes))
else:
    model = AutoModelForCausalLM.from_pretrained("tiny-llama")
if QUIRK == "always checkpoints":
    model.gradient_checkpointing_enable()
QuirkyTrainer(
    model, arguments, data_collator=collator, train_dataset=rows, callbacks=[NoteSettings()]
).train()
