"""Accept values as people type them: bfloat16 for bf16, 8k for 8192, and 5% for 0.05."""

import re
from decimal import Decimal
from typing import Any

SYNONYMS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float8": "fp8",
    "adamw_8bit": "adamw8bit",
    "galore_8bit": "galore8bit",
    "flash_attention_2": "flash2",
    "flash_attention_3": "flash3",
    "flash_attention_4": "flash4",
    "flex_attention": "flex",
    # These are names of packages, which keep their hyphens.
    "flash_attn": "flash-attn",
    "flash_attn-3": "flash-attn-3",
    "flash_attn-4": "flash-attn-4",
    "flash_attn_3": "flash-attn-3",  # as `pip list` shows them
    "flash_attn_4": "flash-attn-4",
}
BINARY_SUFFIXES = {"k": 2**10, "m": 2**20}
DECIMAL_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
# A context of 8k is 8,192 tokens, and a training run of 1T is 10^12. A vocabulary of 32k may be
# either 32,000 or 32,768, so it takes no suffix.
SUFFIXES_BY_KEY = {
    "model.hidden": BINARY_SUFFIXES,
    "model.sliding_window": BINARY_SUFFIXES,
    "model.learned_positions": BINARY_SUFFIXES,
    "cluster.devices": BINARY_SUFFIXES,
    "job.seq_len": BINARY_SUFFIXES,
    # Whoever writes a batch of 4M means tokens, and this key counts sequences.
    "job.global_batch": {"k": BINARY_SUFFIXES["k"]},
    "job.tokens": DECIMAL_SUFFIXES,
}


def standard_spelling(key: str, value: Any) -> Any:
    """Return the value of the setting `key` as the schema spells it."""
    if isinstance(value, list):
        return [standard_spelling(key, item) for item in value]
    if not isinstance(value, str):
        return value
    word = value.strip().lower()

    suffixes = SUFFIXES_BY_KEY.get(key, {})
    count = re.fullmatch(r"(?P<number>\d{1,18}(?:\.\d+)?) ?(?P<suffix>[a-z])", word)
    if count and count["suffix"] in suffixes:
        return float(Decimal(count["number"]) * suffixes[count["suffix"]])

    # A space or a hyphen between two words stands for an underscore, as in zero-bubble.
    word = re.sub(r"(?<=\w)[ -](?=[a-z]|8bit)", "_", word.removeprefix("torch."))
    return SYNONYMS.get(word, word)


def from_percent(value: Any) -> Any:
    """Return 0.05 for a share that is written as 5%, and any other value as it is."""
    percent = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?%", str(value))
    return float(percent[1]) / 100 if percent else value


def squashed(name: str) -> str:
    """Return the form that all spellings of a preset's name have in common.

    It has no capitals, vendor or separators, except between two numbers: Llama-27B is not
    Llama-2-7B.
    """
    name = SYNONYMS.get(name.lower(), name.lower())
    without_vendor = re.sub(r"^(nvidia|amd)", "", name)
    hyphenated = re.sub(r"[\s_-]+", "-", without_vendor)
    return re.sub(r"(?<!\d)-|-(?!\d)", "", hyphenated)
