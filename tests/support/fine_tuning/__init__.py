"""A user's project: a tiny Llama, its data, and the real tools in environments of their own."""

import json
import os
import random
import shlex
import shutil
import subprocess
from pathlib import Path

from support.commands import in_process

ROOT = Path(__file__).parents[3]
STACKS = ROOT / ".venv/stacks"
PROJECT_FILES = Path(__file__).parent / "project"
WORDS = [f"w{number}" for number in range(490)]
SPECIAL = ["<unk>", "<s>", "</s>", "<pad>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|> {{ m['role'] }} {{ m['content'] }} <|im_end|> {% endfor %}"
)
OFFLINE = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "USE_HF": "1",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


def environment(stack, project):
    """Return the variables of a user who has activated a stack's environment, and is offline."""
    subprocess.run([ROOT / "scripts/setup-stacks", stack], check=True)
    path = os.pathsep.join([str(STACKS / stack / "bin"), os.environ["PATH"]])
    variables = {**os.environ, **OFFLINE, "PATH": path, "HF_HOME": str(project / ".cache")}
    del variables["PYTHONPATH"]
    return variables


def with_slow_passes(variables):
    """Return variables with which the recipe with the fewest micro-batches wins, on any machine.

    The tiny model's own steps take about 30 ms, and differ by little more than their noise.
    """
    return variables | {"PYTHONPATH": str(Path(__file__).parent / "slow_passes")}


def sweep(variables, text, steps=4):
    """Run the baseline and one more trial, as these words say, and return the JSON."""
    quick = ["--json", "search.trials=2", "search.repeats=0", f"trainer.steps={steps}"]
    return json.loads(in_process("sweep", *quick, *shlex.split(text), env=variables).stdout)


def edits_of(result):
    return {edit["key"]: (edit["from"], edit["to"]) for edit in result["edits"]}


def make_project(folder):
    """Fill a folder with scripts, configs, data and a model."""
    shutil.copytree(PROJECT_FILES, folder, dirs_exist_ok=True)
    _write_data(folder / "data")
    _write_model(folder / "tiny-llama")
    return folder


def _write_data(folder):
    """Write 200 rows of 8 to 40 words, but for two that have 240."""
    rng = random.Random(0)

    def text(words):
        return " ".join(rng.choices(WORDS, k=words))

    lengths = [rng.randint(8, 40) for _ in range(200)]
    lengths[17] = lengths[101] = 240
    rows_by_task = {
        "sft": [{"text": text(length)} for length in lengths],
        "dpo": [
            {"prompt": text(6), "chosen": f" {text(length)}", "rejected": f" {text(12)}"}
            for length in lengths
        ],
        "grpo": [{"prompt": text(length // 4)} for length in lengths],
        "alpaca": [{"instruction": text(6), "input": "", "output": text(n)} for n in lengths],
    }
    for task, rows in rows_by_task.items():
        (folder / task).mkdir(parents=True)
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / task / "train.jsonl").write_text(lines)
    listing = {"alpaca": {"file_name": "alpaca/train.jsonl"}}
    (folder / "dataset_info.json").write_text(json.dumps(listing))


def _write_model(folder):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate([*SPECIAL, *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=words,
        **dict(zip(("unk_token", "bos_token", "eos_token", "pad_token"), SPECIAL, strict=False)),
        extra_special_tokens=SPECIAL[4:],
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=4096,
        pad_token_id=3,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)
