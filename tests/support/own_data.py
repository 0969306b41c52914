"""Small files of examples, and a real tokenizer whose counts can be worked out by hand.

Each word is a token. Plain text gets a BOS, and a message has three tokens around its words.
"""

import json
from pathlib import Path

CHAT_TEMPLATE = (
    "{% if tools %}{% for tool in tools %}{{ tool.name }} {% endfor %}{% endif %}"
    "{% for m in messages %}"
    "{% if m.role not in ['system', 'user', 'assistant', 'tool'] %}"
    "{{ raise_exception('Unknown role') }}{% endif %}"
    "<start> {{ m.role }} {{ m.content }} {% if m.tool_calls is defined %}call {% endif %}</s> "
    "{% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)


def words(count):
    return " ".join(["w"] * count) + " "


def chat(*word_counts):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": words(n)} for i, n in enumerate(word_counts)]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", "w"])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=chat_template,
    ).save_pretrained(folder)
    return folder
