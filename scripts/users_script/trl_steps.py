"""Take two steps with TRL's own trainers, and print each case's peak of live tensor bytes.

`benchmark_tasks.py` runs this in TRL's environment. Its argument is a JSON file of cases.
"""

import random
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from metering import (
    QUIET_ARGUMENTS,
    STEPS,
    WORDS,
    Case,
    Meter,
    RestartAfterFirstStep,
    count_weights,
    print_peaks,
)
from peft import LoraConfig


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
    arguments = {"output_dir": str(folder / "out"), **QUIET_ARGUMENTS, **case["arguments"]}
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
    meter = Meter()
    with meter.watching():
        trainer = trainer_of(case, folder)
        count_weights(trainer.model)
        if getattr(trainer, "ref_model", None):
            count_weights(trainer.ref_model)
        trainer.add_callback(RestartAfterFirstStep(meter))
        trainer.train()
    return meter.peak_bytes


if __name__ == "__main__":
    print_peaks(peak_bytes)
