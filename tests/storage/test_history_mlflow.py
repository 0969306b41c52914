"""`search.history` reads real MLflow stores, and what a real Trainer leaves behind."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.cli.main import main
from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.outcome import Outcome
from autotune.storage.folder import open_folder
from autotune.storage.mlflow.mirror import Mirror
from autotune.storage.mlflow.tracking import Tracking
from autotune.storage.mlflow.ui_server import choose_port, ui_server
from support.history import files_in, history_of, step_s_of
from support.outcomes import make_result, make_trial, measured

SWEEP = (
    "model=llama3.2-1b cluster=h100 cluster.devices=2 cluster.memory=70GiB framework=torchtitan "
    "job.global_batch=16 job.seq_len=1024 job.lengths=300,1024"
)
OTHER = "model=gpt2 cluster=a100-80gb"
TRIALS = (
    make_trial(0, measured(2.0, 2.0), precision="bf16"),
    make_trial(1, measured(1.0, 1.0), precision="bf16", micro_batch=4, zero=3),
    make_trial(2, Outcome(status="oom"), precision="bf16", micro_batch=8),
    make_trial(3, Outcome(status="failed"), precision="bf16", tp=2),
)
STEP_S = 0.2
TRAIN = f"""
import time
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

class Paced(Trainer):
    def training_step(self, *arguments):
        end_s = time.monotonic() + ({STEP_S} / 2 if self.state.global_step else 1)
        loss = super().training_step(*arguments)
        time.sleep(max(0, end_s - time.monotonic()))
        return loss

sizes = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2, vocab_size=100)
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
arguments = TrainingArguments(
    "output", per_device_train_batch_size=3, gradient_accumulation_steps=2, max_steps=8,
    logging_steps=1, save_strategy="no", report_to="mlflow", use_cpu=True,
    include_num_input_tokens_seen="all",
)
tokens = torch.arange(24)
trainer = Paced(model, arguments, train_dataset=[dict(input_ids=tokens, labels=tokens)] * 48)
trainer.save_metrics("train", trainer.train().metrics)
trainer.save_state()
"""


def mirrored_sweep():
    """Write a sweep to MLflow, and return its folder."""
    request = load_request(SWEEP.split())
    with open_folder(request) as folder:
        result = make_result(request, folder.path, TRIALS)
        folder.write_result(result)
        mirror = Mirror(request, folder, pytest.fail)
        mirror.log_trials(result.trials)
        mirror.log_result(result)
    return folder.path


def runs_in(entry):
    """Return what counts of each run in the entry, in the order of TRIALS."""
    rows, _ = history_of(entry, OTHER)
    runs = [
        (
            replace(row.problem, model=replace(row.problem.model, name="")),
            row.recipe,
            row.fitted,
            row.tokens_per_s_per_device and round(row.tokens_per_s_per_device, 6),
            row.reserved_bytes,
        )
        for row in rows
    ]
    return sorted(runs, key=lambda run: (run[1].tp, run[1].micro_batch))


def test_a_sweeps_experiment_says_what_its_folder_does_and_stays_as_it_is(here, quick_mlflow):
    folder = mirrored_sweep()
    expected, before = runs_in(folder), files_in(here)
    assert [run[2] for run in expected] == [True, True, False, None]
    assert runs_in("mlflow:autotune") == runs_in("sweeps/mlflow.db") == expected
    assert files_in(here) == before

    assert history_of("mlflow:autotune", SWEEP, own=folder / "runs.csv")[0] == []
    with pytest.raises(BadInput, match=r"no experiment called autotun.*autotune"):
        runs_in("mlflow:autotun")

    # MLflow's own client would migrate a store that lacks a table.
    with closing(sqlite3.connect("sweeps/mlflow.db")) as store:
        store.execute("DROP TABLE datasets")
    before = files_in(here)
    assert runs_in("mlflow:autotune") == expected
    assert files_in(here) == before


@pytest.mark.parametrize("uri", [None, "sqlite:///new/mlflow.db", "file:///no/such/mlruns", "runs"])
def test_a_store_that_is_missing_is_not_created(here, monkeypatch, uri):
    if uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(BadInput, match=r"no MLflow store here|does not exist"):
        runs_in("mlflow:autotune")
    assert not files_in(here)


def test_another_programs_database_is_refused(here):
    with closing(sqlite3.connect("study.db")) as store:
        store.execute("CREATE TABLE trials (number)")
    with pytest.raises(BadInput, match=r"study\.db cannot be read.*no such table"):
        runs_in("study.db")


def test_a_server_that_is_down_is_an_error_without_its_password(here, monkeypatch, capsys):
    uri = f"http://me:hunter2@127.0.0.1:{choose_port(0)}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    for entry, message in {"mlflow:autotune": "cannot be read", uri: "takes no address"}.items():
        assert main(["explain", *OTHER.split(), f"search.history={entry}"]) == 2
        error = capsys.readouterr().err
        assert message in error
        assert "hunter2" not in error


@pytest.mark.heavy
@pytest.mark.exhaustive
def test_a_servers_experiment_is_read(here, monkeypatch, quick_mlflow):
    expected, port = runs_in(mirrored_sweep()), choose_port(0)
    with ui_server(Tracking.from_environment(), port):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        assert runs_in("mlflow:autotune") == expected


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return the folder of a real Trainer's run, with its log, its results and its mlruns."""
    folder = tmp_path_factory.mktemp("trainer")
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_EXPERIMENT_NAME": "sft",
        "MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(),
        "OMP_NUM_THREADS": "1",
    }
    with (folder / "train.log").open("w") as log:
        command = [sys.executable, "-u", "-c", TRAIN]
        subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, check=True)
    return folder


@pytest.mark.heavy
@pytest.mark.parametrize("entry", ["mlflow:sft", "mlruns"])
def test_a_trainers_run_in_mlflow_gives_its_model_and_its_recipe(trained, monkeypatch, entry):
    monkeypatch.chdir(trained)
    before = files_in(Path("mlruns"))
    [row], notes = history_of(entry, OTHER)
    model, job = row.problem.model, row.problem.job
    assert (model.layers, model.hidden, model.ffn_hidden, model.vocab) == (2, 32, 64, 100)
    assert (job.seq_len, job.global_batch, row.problem.cluster.label) == (24, 6, "1 x a100-80gb")
    assert (row.recipe.micro_batch, row.recipe.precision) == (3, "fp32")
    assert STEP_S <= step_s_of(row) < 2 * STEP_S  # The whole run's mean is more.
    assert "its adapter" in notes
    assert "its device" in notes
    assert files_in(Path("mlruns")) == before


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("entry", "has_warm_up"),
    [("train.log", False), ("output", False), ("output/all_results.json", True)],
)
def test_a_trainers_files_take_the_rest_from_the_command(trained, monkeypatch, entry, has_warm_up):
    monkeypatch.chdir(trained)
    words = f"{OTHER} cluster.devices=1 job.seq_len=24 job.global_batch=12"
    with pytest.raises(BadInput, match="does not state its recipe"):
        history_of(entry, words)
    [row], notes = history_of(entry, f"{words} baseline=micro_batch=3,recompute=full")
    assert (row.problem.job.global_batch, row.recipe.recompute) == (6, "full")
    assert step_s_of(row) > 0.9 * STEP_S
    assert (step_s_of(row) > 2 * STEP_S) == has_warm_up == ("whole run" in notes)
