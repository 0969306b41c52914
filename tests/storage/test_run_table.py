"""A run table gives back the job that a sweep wrote into it."""

import json

import pytest

from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.problem_columns import problem_columns
from autotune.inputs.tables.run_table import read_run_table
from autotune.trainers.profiling.resizing import reduced
from support.requests import problem_of
from support.tables import as_csv

HARDWARE = "cluster=h100 framework=transformers job.seq_len=512"


def read_back(problem, folder):
    (folder / "runs.csv").write_text(as_csv(problem_columns(problem)))
    _, [row] = read_run_table(folder / "runs.csv", find_presets())
    return row.problem


@pytest.mark.parametrize(
    "words",
    [
        "job.task=dpo job.precompute_reference=true",
        "job.task=grpo job.prompt_len=128 job.kl_beta=0.04 job.vllm_share=0.35 job.vllm_tp=2",
        "job.task=grpo job.vllm_share=0",
        "job.task=classify job.labels=7",
    ],
)
def test_the_task_and_its_keys_are_read_back(words, tmp_path):
    problem = problem_of(f"model=llama3-8b {HARDWARE} {words}")
    assert read_back(problem, tmp_path).job == problem.job


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("bert", ""),
        ("t5", "job.source_len=32"),
        ("qwen3_vl", "job.image_tokens=64 job.freeze_vision=true"),
    ],
)
def test_a_profiled_model_is_read_back_with_what_its_towers_get(tmp_path, model_type, words):
    (tmp_path / "config.json").write_text(json.dumps(reduced({"model_type": model_type})))
    problem = problem_of(f"model={tmp_path / 'config.json'} {HARDWARE} {words}")
    stored = read_back(problem, tmp_path)
    assert (stored.job, stored.model.architecture) == (problem.job, problem.model.architecture)
    assert stored.flops_per_step == problem.flops_per_step
