"""Values as people type them."""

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
}
# A context of 8k is 8,192 tokens, and a training of 1T is 10^12. A vocabulary of 32k may be either, so it has none.
BINARY, DECIMAL = (
    {"k": 2**10, "m": 2**20},
    {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12},
)
MULTIPLES_BY_KEY = {
    **dict.fromkeys(["job.seq_len", "model.hidden", "model.sliding_window"], BINARY),
    **dict.fromkeys(["model.learned_positions", "cluster.devices"], BINARY),
    "job.global_batch": {
        "k": BINARY["k"]
    },  # a batch of 4M is of tokens, and this one is of sequences
    "job.tokens": DECIMAL,
}


def respelled(key: str, value: Any) -> Any:
    """Our spelling of a value that was not valid as typed."""
    if isinstance(value, list):
        return [respelled(key, each) for each in value]
    if not isinstance(value, str):
        return value
    word, multiples = value.strip().lower(), MULTIPLES_BY_KEY.get(key, {})
    if (count := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z])", word)) and count[2] in multiples:
        return float(Decimal(count[1]) * multiples[count[2]])
    word = re.sub(r"(?<=\w)[ -](?=[a-z]|8bit)", "_", word.removeprefix("torch."))
    return SYNONYMS.get(word, word)


def from_percent(value: Any) -> Any:
    """A share that was written as 5% becomes 0.05. Anything else stays as it is."""
    percent = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?%", str(value))
    return float(percent[1]) / 100 if percent else value


def squashed(name: str) -> str:
    """What all spellings of a preset's name have in common. Two numbers stay apart: Llama-27B is not Llama-2-7B."""
    words = re.sub(r"^(nvidia|amd)", "", SYNONYMS.get(name.lower(), name.lower()))
    return re.sub(r"(?<!\d)-|-(?!\d)", "", re.sub(r"[\s_-]+", "-", words))
