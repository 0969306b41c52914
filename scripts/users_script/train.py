"""This is the user's script in benchmark_command.py: a Llama on the Hugging Face Trainer.

It prints when each step ended, and exits before anything is saved.
"""

import json
import os
import random
import resource
import time
from dataclasses import dataclass

import psutil
from tokenizers import Tokenizer, models
from transformers import (
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

VOCABULARY = 4096


@dataclass
class Workload:
    hidden: int = 256
    layers: int = 4
    rows: int = 640
    long_row: int = 0
    """The length of two of the rows, if they are longer than the 16 to 48 tokens of the rest."""
    print_each_step: bool = False
    spare_mib: int = 0
    """An allocation fails once training has taken this much memory, as it would on a full GPU."""


class PrintSteps(TrainerCallback):
    def __init__(self):
        self.starts = 0
        self.ends_s = []

    def on_train_begin(self, args, state, control, **_):
        self.starts += 1
        self.ends_s = [time.perf_counter()]

    def on_step_end(self, args, state, control, **_):
        self.ends_s.append(time.perf_counter())
        if workload.print_each_step:
            print(f"\nENDED {self.ends_s[-1]}", flush=True)

    def on_train_end(self, args, state, control, **_):
        global_batch = state.train_batch_size * args.gradient_accumulation_steps
        figures = {"starts": self.starts, "global_batch": global_batch, "ends_s": self.ends_s}
        print(f"\nFIGURES {json.dumps(figures)}", flush=True)
        os._exit(0)


workload, arguments = HfArgumentParser((Workload, TrainingArguments)).parse_args_into_dataclasses()
set_seed(0)
lengths = [random.randint(16, 48) for _ in range(workload.rows)]
lengths[100] = lengths[400] = workload.long_row or 48
token_rows = [random.choices(range(1, VOCABULARY), k=length) for length in lengths]
config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=workload.hidden,
    intermediate_size=3 * workload.hidden,
    num_hidden_layers=workload.layers,
    num_attention_heads=4,
)
words = Tokenizer(models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
trainer = Trainer(
    LlamaForCausalLM(config),
    arguments,
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    train_dataset=[{"input_ids": row, "labels": row} for row in token_rows],
    callbacks=[PrintSteps()],
)
if workload.spare_mib:
    limit_bytes = psutil.Process().memory_info().data + workload.spare_mib * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
trainer.train()
