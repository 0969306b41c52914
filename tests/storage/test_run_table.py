"""A run table gives back the job that a sweep wrote into it."""

import json

import pytest

from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.run_table import read_run_table
from autotune.storage.run_table import _problem_columns
from support.requests import problem_of
from support.tables import as_csv

HARDWARE = "cluster=h100 framework=transformers job.seq_len=512"


def read_back(problem, folder):
    (folder / "runs.csv").write_text(as_csv(_problem_columns(problem)))
    _, [row] = read_run_table(folder / "runs.csv", find_presets())
    return row.problem


@pytest.mark.parametrize(
    "words",
    [
        "job.task=dpo job.precompute_reference=true",
        "job.task=grpo job.prompt_len=128 job.kl_beta=0.04 job.vllm_share=0.35 job.vllm_tp=2",
        "job.task=grpo job.vllm_share=0",
        "job.task=classify job.labels=7",
        "job.image_tokens=64 job.freeze_vision=true job.source_len=32",
    ],
)
def test_the_task_and_its_keys_are_read_back(words, tmp_path):
    problem = problem_of(f"model=llama3-8b {HARDWARE} {words}")
    assert read_back(problem, tmp_path).job == problem.job


@pytest.mark.heavy
def test_a_profiled_model_is_read_back(tmp_path):
    config = {"model_type": "bert", "architectures": ["BertForMaskedLM"], "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    problem = problem_of(f"model={tmp_path / 'config.json'} {HARDWARE}")
    stored = read_back(problem, tmp_path)
    assert (stored.job.task, stored.model.architecture) == ("mlm", "BertForMaskedLM")
    assert stored.flops_per_step == problem.flops_per_step
