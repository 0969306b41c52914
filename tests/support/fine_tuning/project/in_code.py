"""A script with its arguments in the code, which writes to its output folder from the start."""

import shutil
from pathlib import Path

from common import NoteSettings, collator, rows, tokenizer
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

OUTPUT_DIR = "out"
shutil.rmtree(f"{OUTPUT_DIR}/logs", ignore_errors=True)
Path(OUTPUT_DIR, "logs").mkdir(parents=True)
Path(OUTPUT_DIR, "logs/notes.txt").write_text("a new run")
assert Path(OUTPUT_DIR, "logs/notes.txt").read_text() == "a new run"
tokenizer.save_pretrained(OUTPUT_DIR)

model = AutoModelForCausalLM.from_pretrained("tiny-llama", attn_implementation="eager")
model.gradient_checkpointing_enable()
arguments = TrainingArguments(
    output_dir=OUTPUT_DIR,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=8,
    learning_rate=1e-3,
    num_train_epochs=1,
    save_steps=2,
    eval_strategy="steps",
    eval_steps=20,
    lr_scheduler_type="reduce_lr_on_plateau",
    use_cpu=True,
)
trainer = Trainer(
    model,
    arguments,
    data_collator=collator,
    train_dataset=rows,
    eval_dataset=rows[:4],
    callbacks=[NoteSettings()],
)
loss_before_training = trainer.evaluate()["eval_loss"]
trainer.train(resume_from_checkpoint=any(Path(OUTPUT_DIR).glob("checkpoint-*")))
trainer.save_model()

# A second stage, which no trial has seen.
second = TrainingArguments(OUTPUT_DIR, per_device_train_batch_size=1, gradient_accumulation_steps=8)
assert second.per_device_train_batch_size == 1
