"""Take two steps with TRL's own trainers, and print each case's peak of live tensor bytes.

`benchmark_tasks.py` runs this in TRL's environment. Its argument is a JSON file of cases.
"""

import gc
import importlib
import json
import os
import random
import sys
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from trainers.memory import LiveTensorBytes

SPECIAL_TOKENS = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "<eos>"}
WORDS = [f"w{number}" for number in range(200)]
STEPS = 2
RANK = int(os.environ.get("RANK", 0))

Case = dict[str, Any]


class Meter(LiveTensorBytes):
    """This meter forgets the first step, in which the model is sharded and the state is made."""

    def restart(self) -> None:
        self.peak_bytes = self._live_bytes


class RestartAfterFirstStep(TrainerCallback):
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 1:
            gc.collect()
            self._meter.restart()


def save_model(folder: Path) -> None:
    """Save random weights for the folder's config.json, with a tokenizer of whole words."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate([*SPECIAL_TOKENS.values(), *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL_TOKENS)
    tokenizer.save_pretrained(folder)


def text(words: int) -> str:
    return " " + " ".join(random.choices(WORDS, k=words))


def dataset_of(case: Case) -> Dataset:
    """Return rows of the full length. Every other prompt is a token short, and so is padded."""
    job, rows = case["job"], []
    for number in range(STEPS * job["global_batch"]):
        if job["task"] == "grpo":
            rows.append({"prompt": text(job["prompt_len"] - number % 2)})
        else:
            answer_len = job["seq_len"] - 9  # The prompt has eight tokens, and TRL adds an end.
            rows.append(
                {"prompt": text(8), "chosen": text(answer_len), "rejected": text(answer_len)}
            )
    return Dataset.from_list(rows)


def same_reward(completions: list[str], **_: Any) -> list[float]:
    return [float(len(completion) % 7) for completion in completions]


def trainer_of(case: Case, folder: Path) -> Any:
    job = case["job"]
    arguments = {
        "output_dir": str(folder / "out"),
        "max_steps": STEPS,
        "use_cpu": True,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
        **case["arguments"],
    }
    given: dict[str, Any] = {"model": str(folder), "train_dataset": dataset_of(case)}
    if job["adapter"] == "lora":
        task_type = "SEQ_CLS" if job["task"] == "reward" else "CAUSAL_LM"
        given["peft_config"] = LoraConfig(r=16, task_type=task_type, **case["lora"])
    if job["task"] == "reward":
        return trl.RewardTrainer(args=trl.RewardConfig(**arguments), **given)
    if job["task"] == "dpo":
        precomputes = job["precompute_reference"]
        config = trl.DPOConfig(**arguments, precompute_ref_log_probs=precomputes)
        return trl.DPOTrainer(args=config, **given)
    new_tokens = job["seq_len"] - job["prompt_len"]
    config = trl.GRPOConfig(
        **arguments,
        beta=job["kl_beta"],
        num_generations=2,
        max_completion_length=new_tokens,
        generation_kwargs={"min_new_tokens": new_tokens},
    )
    return trl.GRPOTrainer(args=config, reward_funcs=same_reward, **given)


def peak_bytes(case: Case) -> int:
    """Return the most that live tensors take in the second step."""
    random.seed(0)  # All ranks must have the same data.
    folder = Path(case["folder"])
    meter = Meter(limit_bytes=2**32)
    with meter.watching():
        trainer = trainer_of(case, folder)
        # Weights that were mapped from a file are counted once an operator has returned them.
        for model in (trainer.model, getattr(trainer, "ref_model", None)):
            for weight in model.parameters() if model else ():
                weight.detach()
        del model, weight
        trainer.add_callback(RestartAfterFirstStep(meter))
        trainer.train()
    return meter.peak_bytes


def main() -> None:
    cases = json.loads(Path(sys.argv[1]).read_text())
    if RANK == 0:  # The other rank waits for this as the process group forms.
        for case in cases:
            save_model(Path(case["folder"]))
    if "ON_A_CPU" in os.environ:
        importlib.import_module("sharding_on_a_cpu")
    for case in cases:
        size_bytes = peak_bytes(case)
        gc.collect()
        if RANK == 0:
            print(f"\npeak_bytes {size_bytes}", flush=True)


if __name__ == "__main__":
    main()
