"""Write the settings of a job in a fine-tuning tool's keys."""

from typing import Any

from autotune.frameworks.transformers.keys import AXOLOTL
from autotune.frameworks.transformers.tool_words import ToolWords
from autotune.schema.problem import Problem

ADAPTERS = {"none": "full fine-tuning", "lora": "LoRA", "qlora": "QLoRA", "dora": "DoRA"}


def job_setting_words(problem: Problem, words: ToolWords, key: str, value: Any) -> list[str]:
    """Return the tool's words for a key such as `job.seq_len`, or none if it is autotune's own."""
    if key == "job.seq_len":
        # GRPO limits the prompt and the completion, and has no key for their sum.
        if problem.job.task == "grpo":
            return [f"{value} tokens of prompt and completion"]
        return [words.say("max_length", value)]
    if key == "job.adapter":
        return _adapter_words(words, value)
    if key == "job.fp32_frozen_weights":
        in_16_bits = "bfloat16" if "bf16" in problem.cluster.formats else "float16"
        return [words.say("dtype", "float32" if value else in_16_bits)]
    if key == "job.lora_rank":
        return [words.say("lora_rank", value, f"LoRA rank {value}")]
    if key in ("job.packing", "job.group_by_length", "job.tf32"):
        return [words.say(key.removeprefix("job."), value)]
    return []


def _adapter_words(words: ToolWords, adapter: str) -> list[str]:
    if words.key("adapter") is None:
        return [ADAPTERS[adapter]]
    if adapter == "none":
        return [words.say("adapter", None if words.tool is AXOLOTL else "none")]
    if adapter == "qlora":
        kind = "qlora" if words.tool is AXOLOTL else "lora"
        return [words.say("adapter", kind), words.say("quantised", True)]
    lora = words.say("adapter", "lora")
    return [lora, words.say("dora", True)] if adapter == "dora" else [lora]
