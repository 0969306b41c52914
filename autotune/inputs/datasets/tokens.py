"""Count the tokens of sequences with a tokenizer and its chat template."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from autotune.inputs.datasets.layouts import Chat, Instruction, Text, Untokenised
from autotune.inputs.datasets.question import NAME_A_TOKENIZER
from autotune.schema.dataset import BYTES_PER_TOKEN
from autotune.schema.errors import BadInput

TOKENS_AROUND_A_MESSAGE = 5  # in ChatML, which an estimate assumes
ALPACA_PROMPT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes "
    "the request.\n\n### Instruction:\n{}\n\n### Response:\n{}"
)


class Rendered(NamedTuple):
    """This is the text that the tokenizer is given."""

    text: str
    adds_special_tokens: bool
    """Whether the tokenizer adds its own, such as BOS. A chat template has written them."""


class TokenCounter:
    """A counter loads its tokenizer only if some sequence needs it."""

    def __init__(self, source: str | None, revision: str | None, trust_remote_code: bool) -> None:
        self._source = source
        self._options = {"revision": revision, "trust_remote_code": trust_remote_code}

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, as transformers loads it for a training."""
        from transformers import AutoTokenizer  # slow to import, and token ids do not need it

        try:
            return AutoTokenizer.from_pretrained(self._source, **self._options)
        except Exception as error:  # Each kind of tokenizer and transport has errors of its own.
            reason = " ".join(str(error).split())[:200].rstrip(".")
            if "trust_remote_code" in str(error):
                reason = "it has code of its own, which model.trust_remote_code=true would run"
            raise BadInput(
                f"the tokenizer {self._source} cannot be loaded: {reason}. {NAME_A_TOKENIZER}"
            ) from error

    def render(self, sequence: Untokenised) -> Rendered:
        """Return a sequence's text, with its template or its EOS."""
        if isinstance(sequence, Instruction):
            if self.tokenizer.chat_template:
                return self.render(Chat(sequence.messages))
            *asked, answer = (message["content"] for message in sequence.messages)
            return self.render(Text(ALPACA_PROMPT.format("\n\n".join(asked), answer)))
        if isinstance(sequence, Text):
            eos = self.tokenizer.eos_token or ""
            needs_eos = sequence.ends_with_eos and not sequence.text.endswith(eos)
            return Rendered(sequence.text + eos if needs_eos else sequence.text, True)
        if not self.tokenizer.chat_template:
            raise BadInput(
                f"it is a chat, and the tokenizer {self._source} has no chat template. Add "
                "job.tokenizer= with one that has, such as that of the model's instruct version"
            )
        options = sequence.options | {"tokenize": False}
        try:
            return Rendered(self.tokenizer.apply_chat_template(sequence.messages, **options), False)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadInput(f"the chat template refuses it: {str(error)[:200]}") from error

    def count(self, texts: Sequence[Rendered]) -> list[int]:
        """Return the number of tokens in each text."""
        counts: dict[Rendered, int] = {}
        for adds_special_tokens in {rendered.adds_special_tokens for rendered in texts}:
            alike = [item for item in texts if item.adds_special_tokens == adds_special_tokens]
            encoded = self.tokenizer(
                # The tokenizer refuses half of a surrogate pair, which JSON can hold.
                [item.text.encode(errors="replace").decode() for item in alike],
                add_special_tokens=adds_special_tokens,
                return_attention_mask=False,
                verbose=False,
            )
            counts |= dict(zip(alike, map(len, encoded["input_ids"]), strict=True))
        return [counts[rendered] for rendered in texts]


def estimated_tokens(sequence: Untokenised) -> int:
    """Return the tokens that a sequence is assumed to have, without a tokenizer."""
    if isinstance(sequence, Text):
        return _tokens_by_size(sequence.text) + int(sequence.ends_with_eos)
    tokens = 0
    for message in sequence.messages:
        text = message["content"] + str(message.get("tool_calls", ""))
        tokens += _tokens_by_size(text) + TOKENS_AROUND_A_MESSAGE
    if isinstance(sequence, Chat) and sequence.options.get("tools"):
        tokens += _tokens_by_size(str(sequence.options["tools"]))
    return tokens


def _tokens_by_size(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)
