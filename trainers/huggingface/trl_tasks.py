"""Make TRL's own trainers for DPO, reward modelling and GRPO."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any
from unittest import mock

import datasets
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from autotune.frameworks.transformers.configs import left_to_trl, trl_task_settings
from autotune.frameworks.transformers.trials import completions_per_prompt

from .model import adapter_config
from .rows import SPECIAL_TOKENS, Row
from .setup import Setup

PAD, END = "<pad>", "<end>"


def make_trl_trainer(setup: Setup) -> Any:
    """Return TRL's trainer for the run's task."""
    datasets.disable_progress_bars()
    setup = setup._replace(run=replace(setup.run, recipe=left_to_trl(setup.run.recipe)))
    problem = setup.run.problem
    kind, keywords = {"dpo": _dpo, "reward": _reward, "grpo": _grpo}[problem.job.task](setup)
    model = setup.load()

    def load_reference(*_: Any, **__: Any) -> Any:
        return setup.load(is_reference=True)

    # TRL decides whether it needs a reference model, and would load it from the model's folder.
    with mock.patch.object(sys.modules[kind.__module__], "create_model_from_path", load_reference):
        return kind(
            model=model,
            processing_class=_tokenizer(problem.model.vocab),
            peft_config=adapter_config(problem, model),
            **keywords,
        )


def _arguments(setup: Setup, kind: type, **flags: object) -> Any:
    return setup.arguments(kind, **(trl_task_settings(setup.run.problem.job) or {}), **flags)


def _dpo(setup: Setup) -> tuple[Any, dict[str, Any]]:
    arguments = _arguments(setup, trl.DPOConfig)
    pairs = []
    for chosen, rejected in map(_pair, setup.rows()):
        # One token is the prompt, so that all the others are scored, and one is the end.
        pairs.append(
            {
                "prompt": _text(chosen[:1]),
                "chosen": f" {_text(chosen[1:-1])} {END}",
                "rejected": f" {_text(rejected[1:-1])} {END}",
            }
        )
    return trl.DPOTrainer, {"args": arguments, "train_dataset": datasets.Dataset.from_list(pairs)}


def _reward(setup: Setup) -> tuple[Any, dict[str, Any]]:
    arguments = _arguments(setup, trl.RewardConfig)
    pairs = [
        {"chosen_ids": chosen, "rejected_ids": rejected}
        for chosen, rejected in map(_pair, setup.rows())
    ]
    dataset = datasets.Dataset.from_list(pairs)
    return trl.RewardTrainer, {"args": arguments, "train_dataset": dataset}


def _grpo(setup: Setup) -> tuple[Any, dict[str, Any]]:
    job = setup.run.problem.job
    prompt_len = max(1, job.prompt_len)
    completion_len = job.seq_len - prompt_len
    arguments = _arguments(
        setup,
        trl.GRPOConfig,
        num_generations=completions_per_prompt(job),
        generation_kwargs=json.dumps({"min_new_tokens": completion_len}),
        shuffle_dataset=False,
    )
    prompts = [{"prompt": _text(row.tokens_S[:prompt_len].tolist())} for row in setup.rows()]
    dataset = datasets.Dataset.from_list(prompts)
    return trl.GRPOTrainer, {"args": arguments, "train_dataset": dataset, "reward_funcs": _rewards}


def _rewards(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """Return rewards that cost nothing, and that differ so that there is a gradient."""
    return [float(sum(ids) % 101) for ids in completion_ids]


def _pair(row: Row) -> tuple[list[int], list[int]]:
    """Return a chosen and a rejected sequence of the row's length."""
    tokens = row.tokens_S.tolist()
    return tokens, tokens[::-1]


def _text(tokens: Iterable[int]) -> str:
    return " ".join(map(str, tokens))


@lru_cache(maxsize=1)
def _tokenizer(vocab: int) -> PreTrainedTokenizerFast:
    """Return a tokenizer whose words are the tokens' own numbers."""
    words = {PAD: 0, END: 1} | {str(token): token for token in range(SPECIAL_TOKENS, vocab)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token=PAD))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=PAD, eos_token=END)
