"""What the project's scripts share."""

import json
import os
from pathlib import Path

from transformers import AutoTokenizer, DataCollatorForLanguageModeling, TrainerCallback

tokenizer = AutoTokenizer.from_pretrained("tiny-llama")
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
lines = Path("data/sft/train.jsonl").read_text().splitlines()
rows = [dict(tokenizer(json.loads(line)["text"])) for line in lines]


class NoteSettings(TrainerCallback):
    """At the end of a real training, this writes down how it ran."""

    def on_train_end(self, args, state, control, model, **_):
        if os.environ.get("PYTHON_AUTOTUNE_TRIAL") or not state.is_world_process_zero:
            return
        settings = {
            "micro_batch": args.per_device_train_batch_size,
            "accumulation_steps": args.gradient_accumulation_steps,
            "checkpointing": model.is_gradient_checkpointing,
            "attention": model.config._attn_implementation,
            "learning_rate": args.learning_rate,
            "steps": state.global_step,
        }
        Path("trained.json").write_text(json.dumps(settings))
